"""The openings that a model continues to make its own calibration and parity texts.

The two lists share nothing. Each takes its kinds in turn, so that a few samples cover them all.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chat:
    """A user's message, which goes through the model's chat template."""

    message: str


CALIBRATION: tuple[str | Chat, ...] = (
    "The Baltic Sea is a shallow arm of the Atlantic, bordered by",
    Chat("Explain how a refrigerator keeps food cold."),
    'import csv\n\n\ndef read_orders(path):\n    """',
    "By the time the ferry docked, Marta had decided",
    "长江是中国最长的河流，它发源于",
    "City officials said on Tuesday that the bridge",
    Chat("A train covers 180 km in 2.5 hours. What is its average speed? Show your steps."),
    "Abstract. We study how soil moisture affects",
    "Born in 1871 to a family of weavers, the composer",
    Chat("Write a short, polite email that moves a meeting to Friday."),
    "#include <stdio.h>\n#include <stdlib.h>\n\nstruct node {",
    "Ingredients:\n- 2 cups of flour\n-",
    Chat("请介绍一下春节的传统习俗。"),
    "The home side trailed by two goals at half-time, but",
    "Theorem. Every bounded monotone sequence converges.\nProof.",
    "I bought these headphones three months ago, and",
    "During the siege, which lasted through the winter, the garrison",
    Chat("Write a Python function that merges two sorted lists."),
    "SELECT customer_id, SUM(total) AS revenue\nFROM",
    '"You were not supposed to find that," he said.',
    "人工智能的发展可以分为几个阶段。首先，",
    "Shares of the company fell 7% after it reported",
    Chat("What are the arguments for and against a four-day week?"),
    "Patients with type 2 diabetes are usually advised to",
    "The film's second act, which critics",
    Chat("Tell me a bedtime story about a lighthouse keeper's cat."),
    "export async function fetchUser(id) {\n  const",
    "Section 4. Termination. Either party may",
    Chat("Translate into French: The library closes at six, so come early."),
    "Has anyone else had their laptop freeze after the update? Mine",
    "The red kite is a bird of prey that",
    "To replace a bicycle chain, first",
    "Philosophers have long disagreed about whether",
    Chat("Plan three days in Lisbon on a small budget."),
    '{\n  "name": "inventory-service",\n  "version":',
    "The rain has washed the summer from the hill,\n",
    "那天晚上，老张回到家里，发现",
    "In the general election that followed, the party",
    Chat("Summarize the causes of the First World War in five points."),
    "A star much heavier than the Sun ends its life",
    "# Installation\n\nThis library needs",
    Chat("I feel nervous before job interviews. What can I do?"),
    "fn main() {\n    let mut counts = HashMap::new();",
    "Interviewer: How did the band get started?\n",
    Chat("用简单的话解释什么是通货膨胀。"),
    "Buddhism reached Japan by way of",
    "| Country | Capital | Population |\n|---|---|---|\n|",
    "Lesson 3: Fractions\n\nToday we will learn",
)

PARITY: tuple[str | Chat, ...] = (
    "The printing press changed Europe because",
    Chat("Why is the sky blue by day and red at sunset?"),
    "class LruCache:\n    def __init__(self, capacity):\n",
    "北京是一座历史悠久的城市，",
    "Nobody in the village remembered who had planted the",
    Chat("Give me a weekly plan for learning to swim as an adult."),
    "Researchers announced on Monday that a new battery",
    "To solve the equation 3x + 7 = 22, we",
    "Volcanic islands form where",
    Chat("如何养成良好的阅读习惯？"),
    "public class Account {\n    private long balance;\n",
    "Dear Ms. Okafor,\n\nThank you for",
    "The central bank raised its rate because",
    Chat("Write a shell script that renames every .txt file to .md."),
    "学习一门外语最重要的是",
    "Our hike began before dawn, at the foot of",
)

PROMPTS = {"calibration": CALIBRATION, "parity": PARITY}
