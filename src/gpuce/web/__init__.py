"""The REST service and its page. It holds no rights of its own: each call goes to the daemon with its token."""
