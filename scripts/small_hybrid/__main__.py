"""Scores the small hybrid in the package, or trains a new one and scores that.

Run it from the repository's root: python -m scripts.small_hybrid [--train FOLDER]
"""

import argparse
import logging
from pathlib import Path

from minimax_jax.demo import SMALL_HYBRID
from scripts.small_hybrid import scoring, text, training

TESTS = 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, metavar="FOLDER", help="the Hugging Face folder to create")
    arguments = parser.parse_args()
    logging.basicConfig()
    if arguments.train:
        logging.getLogger("minimax_jax.cli").setLevel(logging.INFO)
        training.train(arguments.train)
    llm = scoring.open_model(arguments.train or SMALL_HYBRID)
    print(f"Held-out loss: {scoring.held_out_loss(llm, TESTS):.3f} nats a token")
    for facts, distracted in [(2, False), (text.MOST_FACTS, False), (text.MOST_FACTS, True)]:
        accuracy = scoring.recall_accuracy(llm, TESTS, facts, distracted)
        print(f"Recall of one fact among {facts}{', after a story' * distracted}: {accuracy:.1%}")


if __name__ == "__main__":
    main()
