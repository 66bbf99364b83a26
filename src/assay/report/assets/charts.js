// Draws one contest at a time, so that no chart holds rows from two kinds of hardware.
(() => {
  "use strict";
  const byId = (id) => document.getElementById(id);
  const { contests, klFloor } = JSON.parse(byId("chart-data").textContent);

  // Paul Tol's muted colours and two of Okabe and Ito's. A marker's shape gives the runtime.
  const COLOURS = ["#332288", "#cc6677", "#117733", "#e69f00", "#56b4e9", "#882255", "#44aa99", "#999933", "#aa4499", "#555555"];
  const SHAPES = [["square", "\u25a0", "\u25a1"], ["circle", "\u25cf", "\u25cb"], ["diamond", "\u25c6", "\u25c7"], ["triangle-up", "\u25b2", "\u25b3"]];
  const [INK, QUIET, GRID] = ["#17212b", "#566372", "#e9edf1"];
  const FONT = getComputedStyle(document.body).fontFamily;
  const MOST_LABELS = 30;

  // Plotly reads tags and entities in every label.
  const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  const clip = (text, most) =>
    text.length > most ? `${text.slice(0, most / 2 - 1)}\u2026${text.slice(-most / 2)}` : text;
  const number = (value) =>
    value.toLocaleString("en", value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
  const ranged = ([value, low, high], unit) => `${number(value)} ${unit} (${number(low)} to ${number(high)})`;
  const pointText = ([batch, sequence]) => `batch ${batch}, sequence ${sequence}`;
  const isNarrow = () => document.documentElement.clientWidth < 760;
  const shape = (contender) => SHAPES[contender.shape % SHAPES.length];
  const symbol = (contender) => shape(contender)[0] + (contender.isEligible ? "" : "-open");
  const title = (contender) => contender.name + contender.remark;
  const axis = (text, more) => ({
    title: { text, standoff: 8 }, gridcolor: GRID, zerolinecolor: GRID, ticklabelstandoff: 4,
    automargin: true, fixedrange: isNarrow(), ...more,
  });
  const whiskers = (figures, color) => ({
    array: figures.map((figure) => figure && figure[2] - figure[0]),
    arrayminus: figures.map((figure) => figure && figure[0] - figure[1]),
    color, thickness: 1, width: 4,
  });

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  function plot(id, traces, layout) {
    const base = {
      width: byId(id).clientWidth, height: 320, margin: { l: 48, r: 16, t: 12, b: 44 },
      font: { family: FONT, size: 12, color: QUIET }, showlegend: false, hovermode: "closest",
      hoverlabel: { bgcolor: "#fff", font: { family: FONT, color: INK }, align: "left" },
      dragmode: isNarrow() ? false : "zoom", // on a phone, a drag has to scroll the page
    };
    const options = { displayModeBar: false, doubleClick: "reset" };
    return Plotly.react(id, traces.map((trace) => ({ hoverinfo: "text", ...trace })), { ...base, ...layout }, options);
  }

  function drawFrontier(contest, point) {
    const field = contest.contenders.filter((c) => c.timings[point] && c.kl !== null);
    byId("frontier").hidden = !field.length;
    byId("no-frontier").hidden = field.length > 0;
    if (!field.length) return null;
    const named = new Map(field.map((c) => [c.name, c]));
    const steps = contest.frontiers[point].map((names) => named.get(names[0]));
    const ringed = contest.frontiers[point].flat().map((name) => named.get(name));
    const decode = (c) => c.timings[point].decode;
    const place = (some) => ({ x: some.map((c) => c.kl), y: some.map((c) => decode(c)[0]) });

    const powers = field.map((c) => Math.log10(c.kl));
    const [least, most] = [Math.min(...powers), Math.max(...powers)];
    const pad = Math.max(0.6, (most - least) * 0.09);
    const [left, right] = [least - pad, most + pad];
    const top = Math.max(...field.map((c) => decode(c)[2])) * 1.14;
    const ticks = [];
    const stride = isNarrow() && right - left > 6 ? 2 : 1;
    for (let power = Math.log10(klFloor); power <= right; power += stride) ticks.push(Math.round(power));
    const tickText = (power, index) => (index ? "" : "\u2264 ") + (power < -3 ? `1e${power}` : Number(`1e${power}`));

    const margin = { l: 62, r: 12, t: 12, b: 52 };
    const height = 400;
    const across = byId("frontier").clientWidth - margin.l - margin.r;
    const down = height - margin.t - margin.b;
    const pixel = (c) => ({
      x: ((Math.log10(c.kl) - left) / (right - left)) * across,
      y: (1 - decode(c)[0] / top) * down,
      text: clip(title(c), 40),
    });
    const others = field.length > MOST_LABELS ? [] : field;
    const labelled = [...new Set([...field.filter((c) => c.isPicked), ...steps, ...others])].slice(0, MOST_LABELS);
    const offsets = placeLabels(labelled.map(pixel), field.map(pixel), steps.map(pixel), across, down, `bold 12px ${FONT}`);
    const annotations = labelled.flatMap((c, index) => offsets[index] ? [{
      x: Math.log10(c.kl), y: decode(c)[0], ax: offsets[index].dx, ay: offsets[index].dy,
      text: plain(pixel(c).text), font: ringed.includes(c) ? { color: INK, weight: 700 } : {},
      arrowhead: 0, arrowwidth: 1, arrowcolor: "#aab4bf", standoff: 7, borderpad: 0,
    }] : []);

    return plot("frontier", [
      { ...place(steps), mode: "lines", hoverinfo: "skip", line: { color: "#8794a2", width: 1.5, dash: "dot" } },
      { ...place(ringed), mode: "markers", hoverinfo: "skip", marker: { symbol: "circle-open", size: 21, color: INK } },
      {
        ...place(field), mode: "markers", error_y: whiskers(field.map(decode), "#8794a2"),
        marker: { size: 11, color: field.map((c) => (c.isShown ? c.colour : "#aab4bf")), symbol: field.map(symbol) },
        hovertext: field.map((c) => `<b>${plain(title(c))}</b><br>${ranged(decode(c), "tokens/s")}<br>KL ${plain(c.klText)}`),
      },
    ], {
      height, margin, annotations,
      xaxis: axis("KL from the fp32 model (log scale)", {
        type: "log", range: [left, right], tickvals: ticks.map((power) => 10 ** power), ticktext: ticks.map(tickText),
      }),
      yaxis: axis("Decode, tokens/s", { range: [0, top] }),
    });
  }

  // `series` are {name, values}, with a value for each of `field`.
  function drawBars(id, field, series) {
    const places = field.map((_, index) => index);
    const isPaired = series.length > 1;
    const longest = Math.max(...series.flatMap(({ values }) => values), 0) || 1;
    return plot(id, series.map(({ name, values }, index) => ({
      type: "bar", orientation: "h", name, x: values, y: places, cliponaxis: false,
      marker: { color: isPaired ? ["#8794a2", "#0067a3"][index] : field.map((c) => c.colour) },
      text: values.map((value) => (value === null ? "" : number(value))), textposition: "outside",
      hovertext: field.map((c, row) => `<b>${plain(title(c))}</b><br>${name}: ${number(values[row] ?? 0)} MB`),
    })), {
      height: 56 + field.length * (isPaired ? 40 : 27) + (isPaired ? 24 : 0), bargap: 0.3,
      margin: { l: 8, r: 16, t: isPaired ? 32 : 8, b: 28 },
      showlegend: isPaired, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      xaxis: axis("", { range: [0, longest * 1.18], tickformat: ",~r" }),
      yaxis: axis("", {
        range: [field.length - 0.5, -0.5], showgrid: false, zeroline: false, fixedrange: true,
        tickvals: places, ticktext: field.map((c) => plain(clip(title(c), isNarrow() ? 26 : 40))),
      }),
    });
  }

  function drawFootprint(shown, point) {
    const field = shown.filter((c) => c.size !== null).sort((a, b) => a.size - b.size);
    const of = (key) => field.map((c) => c.timings[point]?.[key] ?? null);
    const memory = [{ name: "Process", values: of("memory") }, { name: "GPU", values: of("gpuMemory") }];
    return Promise.all([
      drawBars("size", field, [{ name: "Size", values: field.map((c) => c.size) }]),
      drawBars("memory", field, memory.filter(({ values }) => values.some((value) => value !== null))),
    ]);
  }

  function drawCurve(contest, shown, point, measure, along) {
    const [moving, fixed] = along === "batch" ? [0, 1] : [1, 0];
    const line = [...contest.points.keys()].filter((i) => contest.points[i][fixed] === contest.points[point][fixed]);
    const x = line.map((i) => contest.points[i][moving]);
    const isRate = measure === "decode";
    return plot(`${measure}-${along}`, shown.map((c) => {
      const figures = line.map((i) => c.timings[i]?.[measure] ?? null);
      return {
        x, y: figures.map((figure) => figure && figure[0]), error_y: whiskers(figures, c.colour),
        mode: "lines+markers", marker: { size: 8, symbol: symbol(c) },
        line: { color: c.colour, width: 1.75, dash: c.isEligible ? "solid" : "dot" },
        hovertext: figures.map((figure) => figure && `<b>${plain(title(c))}</b><br>${ranged(figure, isRate ? "tokens/s" : "ms")}`),
      };
    }), {
      xaxis: axis(along === "batch" ? "Batch" : "Sequence, tokens", {
        type: "log", ...(x.length <= 10 && { tickvals: x, ticktext: x.map(String) }),
      }),
      yaxis: isRate ? axis("", { rangemode: "tozero" }) : axis("log scale", logTicks(shown, line)),
    });
  }

  // Plotly's own minor labels on a log axis are bare digits, which read as values.
  function logTicks(shown, line) {
    const times = shown.flatMap((c) => line.flatMap((i) => c.timings[i]?.firstToken[0] ?? []));
    const ratio = Math.max(...times) / Math.min(...times);
    if (!(ratio > 5)) return { type: "log", tickformat: ",~r" };
    const tickvals = [];
    for (let power = -2; power < 8; power++) {
      for (const digit of ratio > 300 ? [1] : [1, 2, 5]) tickvals.push(digit * 10 ** power);
    }
    return { type: "log", tickvals, ticktext: tickvals.map(number) };
  }

  async function draw() {
    delete document.body.dataset.drawn;
    const contest = contests[byId("contest").selectedIndex];
    const point = byId("point").selectedIndex;
    const shown = contest.contenders.filter((c) => c.isShown);
    const [batch, sequence] = contest.points[point];
    const captions = { point: pointText([batch, sequence]), batch: `batch ${batch}`, sequence: `sequence ${sequence}` };
    for (const [name, text] of Object.entries(captions)) {
      for (const span of document.querySelectorAll(`.at-${name}`)) span.textContent = `at ${text}`;
    }
    document.querySelector(".scope").replaceChildren(`${contest.title} `, element("span", {}, contest.hardware));
    byId("key").replaceChildren(...shown.map((c) =>
      element("span", {}, element("i", { style: `color: ${c.colour}` }, shape(c)[c.isEligible ? 1 : 2]), title(c))));
    await Promise.all([
      drawFrontier(contest, point),
      drawFootprint(shown, point),
      ...["decode", "firstToken"].flatMap((measure) =>
        ["batch", "sequence"].map((along) => drawCurve(contest, shown, point, measure, along))),
    ]);
    document.body.dataset.drawn = "true";
  }

  function chooseContest() {
    const contest = contests[byId("contest").selectedIndex];
    byId("point").replaceChildren(...contest.points.map((point) => element("option", {}, pointText(point))));
    byId("point").selectedIndex = contest.point;
    const rate = (c) => c.timings[contest.point]?.decode[0] ?? 0;
    [...contest.contenders]
      .sort((a, b) => b.isPicked - a.isPicked || b.isEligible - a.isEligible || rate(b) - rate(a))
      .forEach((c, rank) => {
        c.colour = COLOURS[rank % COLOURS.length];
        c.isShown ??= rank < COLOURS.length;
      });
    const boxes = [...contest.contenders].sort((a, b) => b.isShown - a.isShown).map((c) => {
      const box = element("input", { type: "checkbox", checked: c.isShown });
      box.addEventListener("change", () => {
        c.isShown = box.checked;
        draw();
      });
      return element("label", {}, box, " ", c.name);
    });
    byId("shown").lastElementChild.replaceChildren(...boxes);
    draw();
  }

  byId("contest").append(...contests.map((contest) =>
    element("option", {}, contest.title + (contest.isSplit ? `: ${contest.hardware}` : ""))));
  byId("contest").parentElement.hidden = contests.length === 1;
  byId("contest").addEventListener("change", chooseContest);
  byId("point").addEventListener("change", draw);
  // Labels are placed in pixels, so a new width needs more than Plotly's own resizing.
  let [width, timer] = [innerWidth, 0];
  addEventListener("resize", () => {
    if (innerWidth === width) return;
    width = innerWidth;
    clearTimeout(timer);
    timer = setTimeout(draw, 100);
  });
  chooseContest();
})();
