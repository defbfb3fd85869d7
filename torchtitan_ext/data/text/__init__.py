"""Plain text as a stream of token windows."""
