"""Conversations: from OpenAI-style messages to the prompt that a model was trained on, and from its reply back."""
