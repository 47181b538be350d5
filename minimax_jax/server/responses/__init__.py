"""OpenAI's Responses protocol, with nothing stored."""
