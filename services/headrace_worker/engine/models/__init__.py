"""What a model is, apart from any back end: its description, and its weights as they are stored."""
