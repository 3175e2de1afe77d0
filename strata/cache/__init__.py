"""What has been computed and can be reused, as numbers of pages and checkpoints. The runner holds the bytes."""
