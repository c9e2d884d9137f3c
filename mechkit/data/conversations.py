"""A table of conversations, read as turns. A turn is a user's message and the reply to it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mechkit.data.tables import has_column, label_key, labels, numbers
from mechkit.data.templates import Message
from mechkit.data.texts import cell_texts, row_words
from mechkit.messages import MechkitError, notice


@dataclass(frozen=True)
class Turn:
    row: int  # of the table
    message: str
    reply: str  # empty where none is given


@dataclass(frozen=True)
class Conversation:
    name: str
    system: str | None
    turns: list[Turn]


def read_conversations(
    table: pd.DataFrame, *, text: str, conversation: str, reply: str | None
) -> list[Conversation]:
    """From a row for each turn, or from a row for each conversation that holds its messages."""
    contents = row_words(table, text)
    said = [content for content in contents if isinstance(content, str)]
    if len(said) == len(contents):
        return _from_turns(table, said, conversation, reply)
    # Many chat data sets keep the messages themselves in a column "conversation".
    named = has_column(table, conversation) and label_key(conversation) != label_key(text)
    names = labels(table, conversation) if named else np.arange(1, len(table) + 1)
    conversations = []
    for row, content in enumerate(contents):
        if isinstance(content, str):
            raise MechkitError(
                f"Row {row + 1} is text, and others are chat messages. Use one form."
            )
        conversations.append(_from_messages(str(names[row]), row, content))
    return conversations


def _from_turns(
    table: pd.DataFrame, messages: list[str], conversation: str, reply: str | None
) -> list[Conversation]:
    def optional(name: str) -> list[str]:
        return cell_texts(table, name, empty=True) if has_column(table, name) else [""] * len(table)

    names = labels(table, conversation)
    numbered = has_column(table, "turn")
    order = numbers(table, "turn") if numbered else np.arange(len(table))
    starts = pd.Series(order).groupby(names).min()
    if numbered and starts.nunique() > 1:
        notice(
            f'Conversation "{starts.idxmax()}" begins at turn {starts.max():g}, and another at '
            f"{starts.min():g}. If its name is mistyped, it has lost its earlier turns."
        )
    replies = cell_texts(table, reply, empty=True) if reply else optional("reply")
    answers, systems = optional("answer"), optional("system")
    conversations = []
    for name, own in pd.Series(order).groupby(names, sort=False):
        if own.duplicated().any():
            twice = own[own.duplicated()].iloc[0]
            raise MechkitError(f'Conversation "{name}" has turn {twice:g} twice. Renumber one.')
        rows = own.sort_values().index
        system = {systems[row] for row in rows if systems[row].strip()}
        if len(system) > 1:
            raise MechkitError(f'Conversation "{name}" has several system prompts. Keep one.')
        turns = [Turn(row, messages[row], replies[row] or answers[row]) for row in rows]
        conversations.append(Conversation(str(name), next(iter(system), None), turns))
    return conversations


def _from_messages(name: str, row: int, messages: list[Message]) -> Conversation:
    system = messages[0]["content"] if messages[0]["role"] == "system" else None
    spoken = messages[system is not None :]
    roles = [message["role"] for message in spoken]
    if not roles or roles != [("user", "assistant")[i % 2] for i in range(len(roles))]:
        raise MechkitError(
            f"Row {row + 1} has the roles {', '.join(m['role'] for m in messages)}. After any "
            "system prompt, user and assistant must take turns, and the user must begin."
        )
    words = [*(message["content"] for message in spoken), ""]
    return Conversation(
        name, system, [Turn(row, *words[i : i + 2]) for i in range(0, len(roles), 2)]
    )
