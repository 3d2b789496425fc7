"""The proxy in front of an engine. A request is a coroutine; a token is only a callback."""
