"""`make test-dist`: what is shipped, used from outside the checkout. These tests download."""
