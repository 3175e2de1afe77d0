"""The child process that holds the tensors, and the server's handle on it."""
