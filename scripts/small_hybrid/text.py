"""Its text, all of it generated: chats that test recall, ask for capitals and sums, and tell stories."""

import random
from collections.abc import Callable
from typing import NamedTuple

from tests.tiny import SPECIAL_TOKENS

END, _, USER, ASSISTANT = SPECIAL_TOKENS
ROWS, MOST_FACTS = "ABCDEFGHJK", 6

CAPITALS = {
    "France": "Paris",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Japan": "Tokyo",
    "China": "Beijing",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Canada": "Ottawa",
    "Germany": "Berlin",
    "Greece": "Athens",
}
ANIMALS = ("fox", "owl", "hare", "crab", "goat", "mole", "swan", "toad")
MOODS = ("small", "old", "shy", "brave", "tired", "merry")
PLACES = ("river", "hill", "barn", "forest", "garden", "bridge")
THINGS = ("key", "bell", "map", "shoe", "lamp", "coin", "drum")
EVENTS = (
    "The {animal} took the {thing} to the {elsewhere}.",
    "At the {elsewhere} there was a {mood} {friend}.",
    "The {friend} asked for the {thing}, and the {animal} said no.",
    "It began to rain, so the {animal} hid the {thing}.",
    "The {friend} and the {animal} sang by the {place}.",
)
ABOUT = "I am a very small model. I know some capitals, sums and stories, and I recall seats, such as A7."

Turn = tuple[str, str]


class Recall(NamedTuple):
    """Each answer ends in a digit, which only the first turn can tell."""

    opening: list[Turn]
    questions: list[Turn]


def draw_facts(chance: random.Random, count: int) -> dict[str, str]:
    """Seats, by their rows. They are drawn afresh for each chat, so none can be learned by heart."""
    return {row: f"{row}{chance.randrange(10)}" for row in chance.sample(ROWS, count)}


def drill(chance: random.Random) -> str:
    """A few seats over and over, as in "A7A K3K A7A". Without these the model only guesses among the digits.

    Having to repeat the row teaches it to keep the row at the digit's position, which is where a look-up must find it.
    """
    seats = list(draw_facts(chance, chance.randint(2, MOST_FACTS - 1)).values())
    return " ".join(seat + seat[0] for seat in chance.choices(seats, k=16))


def recall(chance: random.Random, facts: int, distracted: bool) -> Recall:
    told = draw_facts(chance, facts)
    opening = [(" ".join(told.values()), "OK."), *([story(chance)] if distracted else [])]
    asked = chance.sample(list(told), facts)
    forms = ["Which seat in {}?", *["{}?"] * (facts - 1)]
    return Recall(opening, [(form.format(name), told[name]) for form, name in zip(forms, asked, strict=True)])


def story(chance: random.Random) -> Turn:
    (animal, friend), (place, elsewhere) = chance.sample(ANIMALS, 2), chance.sample(PLACES, 2)
    words = {"animal": animal, "friend": friend, "place": place, "elsewhere": elsewhere, "thing": chance.choice(THINGS)}
    lines = ["One day the {mood} {animal} found the {thing} by the {place}."]
    lines += [*chance.sample(EVENTS, chance.randint(1, 3)), "Then the {animal} went home."]
    asked = chance.choice(("Tell me a story.", f"Tell me about the {animal}."))
    return asked, " ".join(line.format(**words, mood=chance.choice(MOODS)) for line in lines)


def question(chance: random.Random) -> Turn:
    (country, city), a, b = chance.choice(list(CAPITALS.items())), chance.randrange(10), chance.randrange(10)
    capital = f"What is the capital of {country}?", f"The capital of {country} is {city}."
    greeting = chance.choice(("Hi", "Hello", "Who are you?", "What can you do?")), ABOUT
    return chance.choices([capital, (f"What is {a}+{b}?", f"{a}+{b} is {a + b}."), greeting], [8, 20, 1])[0]


def chat(chance: random.Random) -> str:
    if (kind := chance.random()) < 0.1:
        return drill(chance)
    if kind < 0.7:
        opening, questions = recall(chance, chance.randint(1, MOST_FACTS), distracted=chance.random() < 0.15)
        return spell(opening + questions)
    return spell([(story if chance.random() < 0.15 else question)(chance) for _ in range(chance.randint(1, 4))])


def spell(turns: list[Turn]) -> str:
    """As the chat template would."""
    return "".join(f"{USER}{asked}{END}{ASSISTANT}{answer}{END}" for asked, answer in turns)


def sample(write: Callable[[random.Random], str], count: int, purpose: str) -> list[str]:
    chance = random.Random(purpose)
    return [write(chance) for _ in range(count)]
