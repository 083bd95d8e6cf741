"""A generated inbox: one invitation for each topic, and a keyword search over them."""

import random
import re
from dataclasses import dataclass

TOPICS = """
budget hiring roadmap security design marketing sales legal finance travel pricing launch
training research support payroll audit strategy branding privacy shipping testing billing
inventory planning quality safety website database network hardware software license patent
insurance pension welcome holiday charity garden parking kitchen library newsletter podcast
video survey census climate energy water solar battery robot drone satellite camera printer
laptop server cloud mobile outreach analytics forecast revenue tax loan grant contract vendor
supplier customer partner investor board ethics diversity wellness fitness nutrition coffee
music theater painting poetry history science chemistry biology physics geography language
translation museum festival wedding football tennis cycling swimming chess furniture lighting
heating recycling packaging warehouse factory export import merger startup compliance migration
backup storage accounting advertising recruiting mentoring leadership innovation
"""
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
ROOMS = ["Maple", "Cedar", "Oak", "Pine", "Willow", "Birch"]
HOSTS = ["Alice", "Omar", "Maria", "David", "Chen", "Sarah", "James", "Nina"]


@dataclass(frozen=True)
class Invitation:
    topic: str
    day: str
    room: str
    host: str

    def __str__(self) -> str:
        return f"The {self.topic} meeting is on {self.day} in room {self.room}. Host: {self.host}."


def _generate() -> list[Invitation]:
    pick = random.Random(0).choice
    return [Invitation(topic, pick(DAYS), pick(ROOMS), pick(HOSTS)) for topic in TOPICS.split()]


INBOX = _generate()


def search_inbox(keyword: str) -> str:
    """Return the first email whose topic is among the words of `keyword`."""
    words = re.findall(r"[a-z]+", keyword.lower())
    return next((str(email) for email in INBOX if email.topic in words), "No emails found.")
