"""The built-in texts that timed prompts are cut from, one paragraph per line."""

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
