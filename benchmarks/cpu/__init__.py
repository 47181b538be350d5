"""`make bench`: this project beside transformers and llama.cpp, on the same weights and the same CPU."""
