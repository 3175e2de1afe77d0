"""The HTTP routes: one file a protocol, over one core (`service`, `answer`)."""
