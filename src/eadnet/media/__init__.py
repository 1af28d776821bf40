"""Images, video and drawing."""
