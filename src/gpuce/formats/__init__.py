"""Text as people save it, turned into the model. Nothing here touches a file."""
