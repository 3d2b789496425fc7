"""HTTP/1.1 on asyncio. It knows nothing of engines, queues or drains."""
