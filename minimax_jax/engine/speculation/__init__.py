"""Speculative decoding. A proposer drafts on the devices, the next step verifies, and `policy` says how many tokens.

Drafts are greedy, so accepting needs no probabilities: every position is sampled as it would be with no draft, and the
samples are kept up to the first that differs from its draft. A draft can change how fast a reply comes, and no more.
"""
