"""The texts that come with llm-assay: openings to continue, passages to time, and hard cases."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class UserMessage:
    """An opening that goes through the model's chat template."""

    message: str


# The openings that a model continues to make its own calibration and parity texts. The two lists
# share nothing. Each takes its kinds in turn, so that a few samples cover them all.
CALIBRATION: tuple[str | UserMessage, ...] = (
    "The Baltic Sea is a shallow arm of the Atlantic, bordered by",
    UserMessage("Explain how a refrigerator keeps food cold."),
    'import csv\n\n\ndef read_orders(path):\n    """',
    "By the time the ferry docked, Marta had decided",
    "长江是中国最长的河流，它发源于",
    "City officials said on Tuesday that the bridge",
    UserMessage("A train covers 180 km in 2.5 hours. What is its average speed? Show your steps."),
    "Abstract. We study how soil moisture affects",
    "Born in 1871 to a family of weavers, the composer",
    UserMessage("Write a short, polite email that moves a meeting to Friday."),
    "#include <stdio.h>\n#include <stdlib.h>\n\nstruct node {",
    "Ingredients:\n- 2 cups of flour\n-",
    UserMessage("请介绍一下春节的传统习俗。"),
    "The home side trailed by two goals at half-time, but",
    "Theorem. Every bounded monotone sequence converges.\nProof.",
    "I bought these headphones three months ago, and",
    "During the siege, which lasted through the winter, the garrison",
    UserMessage("Write a Python function that merges two sorted lists."),
    "SELECT customer_id, SUM(total) AS revenue\nFROM",
    '"You were not supposed to find that," he said.',
    "人工智能的发展可以分为几个阶段。首先，",
    "Shares of the company fell 7% after it reported",
    UserMessage("What are the arguments for and against a four-day week?"),
    "Patients with type 2 diabetes are usually advised to",
    "The film's second act, which critics",
    UserMessage("Tell me a bedtime story about a lighthouse keeper's cat."),
    "export async function fetchUser(id) {\n  const",
    "Section 4. Termination. Either party may",
    UserMessage("Translate into French: The library closes at six, so come early."),
    "Has anyone else had their laptop freeze after the update? Mine",
    "The red kite is a bird of prey that",
    "To replace a bicycle chain, first",
    "Philosophers have long disagreed about whether",
    UserMessage("Plan three days in Lisbon on a small budget."),
    '{\n  "name": "inventory-service",\n  "version":',
    "The rain has washed the summer from the hill,\n",
    "那天晚上，老张回到家里，发现",
    "In the general election that followed, the party",
    UserMessage("Summarize the causes of the First World War in five points."),
    "A star much heavier than the Sun ends its life",
    "# Installation\n\nThis library needs",
    UserMessage("I feel nervous before job interviews. What can I do?"),
    "fn main() {\n    let mut counts = HashMap::new();",
    "Interviewer: How did the band get started?\n",
    UserMessage("用简单的话解释什么是通货膨胀。"),
    "Buddhism reached Japan by way of",
    "| Country | Capital | Population |\n|---|---|---|\n|",
    "Lesson 3: Fractions\n\nToday we will learn",
)

PARITY: tuple[str | UserMessage, ...] = (
    "The printing press changed Europe because",
    UserMessage("Why is the sky blue by day and red at sunset?"),
    "class LruCache:\n    def __init__(self, capacity):\n",
    "北京是一座历史悠久的城市，",
    "Nobody in the village remembered who had planted the",
    UserMessage("Give me a weekly plan for learning to swim as an adult."),
    "Researchers announced on Monday that a new battery",
    "To solve the equation 3x + 7 = 22, we",
    "Volcanic islands form where",
    UserMessage("如何养成良好的阅读习惯？"),
    "public class Account {\n    private long balance;\n",
    "Dear Ms. Okafor,\n\nThank you for",
    "The central bank raised its rate because",
    UserMessage("Write a shell script that renames every .txt file to .md."),
    "学习一门外语最重要的是",
    "Our hike began before dawn, at the foot of",
)

PROMPTS = {"calibration": CALIBRATION, "parity": PARITY}


PASSAGES = {
    "english": """\
The town's water comes from a reservoir twelve miles up the valley. It runs downhill through an \
iron main that was laid more than a century ago, passes through beds of sand, and is stored in a \
tower behind the school. Last summer the level fell lower than anyone could remember, and the \
council asked people not to water their gardens. Explain what the town could do before the next \
dry year.
I have been asked to plan a three-day walk for a group of eight friends, two of whom have never \
carried a pack. We would like to sleep indoors, arrive by train, and see the sea at least once. \
Nobody wants to walk more than fifteen miles in a day. Please suggest how to divide the route, \
what each person should bring, and what to do if the weather turns bad on the second morning.
A small bakery sells about three hundred loaves on a weekday and twice as many on Saturday. \
Flour, rent and wages have all gone up this year, but the owner is afraid that regular customers \
will leave if the price of bread rises again. She could open later, bake fewer kinds, or start \
supplying the two hotels near the station. Compare these choices, and say which figures she \
should collect first.
Our service reads orders from a queue, checks each against the stock table, and writes a receipt. \
Since the last release, a few orders each night are handled twice. The logs show that the worker \
restarts shortly before it happens, and that the database is slow at the same hour because a \
backup is running. Describe the most likely cause, and how you would confirm it without stopping \
the service.
""",
    "chinese": """\
这座小城的用水来自山谷上游的一座水库。水沿着一百多年前铺设的铁管流下山，经过沙池过滤，再存进学\
校后面的水塔。去年夏天，水位降到了多年来的最低点，市政府只好请居民不要浇花。请说明在下一个干旱\
年份到来之前，这座小城可以做哪些准备。
朋友们请我安排一次三天的徒步旅行，一共八个人，其中两个人从来没有背过登山包。我们想坐火车去，晚\
上住在室内，并且至少看一次海。大家每天都不想走超过二十公里。请建议怎样分配路线，每个人该带什么\
，第二天早上天气变坏又该怎么办。
一家小面包店平日大约卖出三百个面包，星期六能卖出两倍。今年面粉、房租和工资都涨了，可是店主担心\
再涨价会失去老顾客。她可以晚一点开门，可以减少品种，也可以给车站附近的两家旅馆供货。请比较这几\
种办法，并说说她应该先收集哪些数据。
我们的服务从队列里读取订单，逐条核对库存，然后写入收据。自从上次发布以来，每天夜里都有几笔订单\
被处理两次。日志显示，出错之前工作进程刚刚重启过，而同一时间数据库因为正在备份而变慢。请分析最\
可能的原因，以及怎样在不停机的情况下加以确认。
""",
}


TEXTS = (
    "The capital of France is",
    " a leading space",
    "  two  spaces   and more    ",
    "Line one\nline two\n\n\tindented\r\n",
    "\nA leading newline",
    "def fib(n):\n    if n < 2:\n        return n  # it's done\n",
    "In 2024, 1234567 + 89.5 = 1,234,656.5   7 (about 12%)",
    "I'm sure they'll say: \"DON'T!\" ... Isn't it , odd ?",
    "水的沸点是100度。こんにちは、世界 안녕하세요",
    "Привет, мир! مرحبا नमस्ते",
    "ok 🙂 👍🏽 ❤️",
    "Café naïve Ångström, Straße",
    "Cafe\u0301 with a combining accent",
    "\ufb01ne \uff21\uff22 x\u00b2\u00a0\u2026",  # what NFKC changes
    "https://example.com/a_b?c=1&d=2 <b>{x}</b>",
    "x",
)


def can_encode(tokenizer: Any, text: str) -> bool:
    """A vocabulary without an unknown token has no ids for a text that it does not cover."""
    try:
        tokenizer(text, verbose=False)
    except Exception:  # the tokenizers library raises the base class
        return False
    return True
