"""Recognise multiple-choice questions, and the option that a reply names."""

from headrace.routing.questions.question import Question
from headrace.routing.questions.reader import MAX_OPTIONS, read_question

__all__ = ["MAX_OPTIONS", "Question", "read_question"]
