"""What `headrace status` shows, once or as it changes. It needs only the client."""
