"""Chooses a prompt's task, by reading graph problems and multiple-choice questions."""
