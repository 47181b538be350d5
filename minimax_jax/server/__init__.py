"""An OpenAI-compatible server. The engine runs on the main thread and HTTP on another, and `jobs` joins the two."""
