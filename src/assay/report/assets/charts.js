// Draws one contest at a time, so that no chart holds rows from two kinds of hardware.
// A scene is {root, contest, point, shown, isPrinted}: what to draw, and the element to draw it in.
(() => {
  "use strict";
  const { contests, klFloor, klBound, opening } = JSON.parse(byId("chart-data").textContent);

  // Paul Tol's muted colours and two of Okabe and Ito's. A marker's shape gives the runtime.
  const COLOURS = ["#332288", "#cc6677", "#117733", "#e69f00", "#56b4e9", "#882255", "#44aa99", "#999933", "#aa4499", "#555555"];
  const SHAPES = [["square", "\u25a0", "\u25a1"], ["circle", "\u25cf", "\u25cb"], ["diamond", "\u25c6", "\u25c7"], ["triangle-up", "\u25b2", "\u25b3"]];
  const [INK, QUIET, GRID, FADED] = ["#17212b", "#566372", "#e9edf1", "#aab4bf"];
  const FONT = getComputedStyle(document.body).fontFamily;
  const MOST_NAMES = 30;
  const PRINTED_WIDTH = 960;

  // Plotly reads tags and entities in every label.
  const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  // A long name is wrapped and never shortened, since two names may differ anywhere.
  const wrapped = (text, most) => text.match(new RegExp(`.{1,${most}}$|.{${most / 2},${most - 1}}[ +_-]|.{1,${most}}`, "gsu"));
  const number = (value) =>
    value.toLocaleString("en", value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
  const ranged = ({ value, low, high, flaw }, unit) =>
    `${number(value)} ${unit} (${number(low)} to ${number(high)})${flaw && `, ${flaw}`}`;
  const pointText = ([batch, sequence]) => `batch ${batch}, sequence ${sequence}`;
  const isNarrow = (scene) => !scene.isPrinted && document.documentElement.clientWidth < 760;
  const shape = (contender) => SHAPES[contender.shape % SHAPES.length];
  const symbol = (contender) => shape(contender)[0] + (contender.isEligible ? "" : "-open");
  const swatch = (contender, colour) => element("i", { style: `color: ${colour}` }, shape(contender)[contender.isEligible ? 1 : 2]);
  const title = (contender) => contender.name + contender.remark;
  const part = (scene, name) => scene.root.querySelector(`[data-part="${name}"]`);
  const widthOf = (scene, name) =>
    scene.isPrinted ? PRINTED_WIDTH / (name === "frontier" ? 1 : 2) : part(scene, name).clientWidth;
  const axis = (scene, text, more) => ({
    title: { text, standoff: 8 }, gridcolor: GRID, zerolinecolor: GRID, ticklabelstandoff: 4,
    automargin: true, fixedrange: isNarrow(scene), ...more,
  });
  const whiskers = (figures, color) => ({
    array: figures.map((figure) => figure && figure.high - figure.value),
    arrayminus: figures.map((figure) => figure && figure.value - figure.low),
    color, thickness: 1, width: 4,
  });

  function plot(scene, name, traces, own) {
    const chart = part(scene, name);
    const layout = {
      width: widthOf(scene, name), height: scene.isPrinted ? 240 : 320, margin: { l: 48, r: 16, t: 12, b: 44 },
      font: { family: FONT, size: 12, color: QUIET }, showlegend: false, hovermode: "closest",
      hoverlabel: { bgcolor: "#fff", font: { family: FONT, color: INK }, align: "left" },
      dragmode: isNarrow(scene) ? false : "zoom", // on a phone, a drag has to scroll the page
      ...own,
    };
    const options = { displayModeBar: false, doubleClick: "reset", staticPlot: scene.isPrinted };
    // After Plotly.react, a double click would go back to the axes of the first drawing.
    const drawn = Plotly.newPlot(chart, traces.map((trace) => ({ hoverinfo: "text", ...trace })), layout, options);
    // With this, the style sheet can fit a chart to any paper.
    for (const svg of chart.querySelectorAll(".main-svg")) svg.setAttribute("viewBox", `0 0 ${layout.width} ${layout.height}`);
    return drawn;
  }

  function drawFrontier(scene) {
    const { contest, point } = scene;
    const field = contest.contenders.filter((c) => c.timings[point] && c.kl !== null);
    part(scene, "frontier").hidden = !field.length;
    part(scene, "no-frontier").hidden = field.length > 0;
    part(scene, "numbers").replaceChildren();
    if (!field.length) return null;
    const named = new Map(field.map((c) => [c.name, c]));
    const steps = contest.frontiers[point].map((names) => named.get(names[0]));
    const ringed = contest.frontiers[point].flat().map((name) => named.get(name));
    const decode = (c) => c.timings[point].decode;
    const place = (some) => ({ x: some.map((c) => c.kl), y: some.map((c) => decode(c).value) });
    const colour = (c) => (scene.shown.includes(c) ? c.colour : FADED);

    const powers = field.map((c) => Math.log10(c.kl));
    const [least, most] = [Math.min(...powers), Math.max(...powers)];
    const pad = Math.max(0.6, (most - least) * 0.09);
    const [left, right] = [least - pad, most + pad];
    const top = Math.max(...field.map((c) => decode(c).high)) * 1.14;
    const ticks = [];
    const stride = isNarrow(scene) && right - left > 6 ? 2 : 1;
    for (let power = Math.log10(klFloor); power <= right; power += stride) ticks.push(Math.round(power));
    const tickText = (power, index) => (index ? "" : "\u2264 ") + (power < -3 ? `1e${power}` : Number(`1e${power}`));

    const margin = { l: 62, r: 12, t: 12, b: 52 };
    const height = 400;
    const room = { width: widthOf(scene, "frontier") - margin.l - margin.r, height: height - margin.t - margin.b, font: `bold 12px ${FONT}` };
    const pixel = (c) => ({ x: ((Math.log10(c.kl) - left) / (right - left)) * room.width, y: (1 - decode(c).value / top) * room.height });
    const fastestFirst = [...field].sort((a, b) => decode(b).value - decode(a).value);
    const labelled = [...new Set([...field.filter((c) => c.isWinner), ...steps, ...fastestFirst])];
    const label = (text, line, rules) => {
      const offsets = placeLabels(labelled.map((c) => ({ ...pixel(c), text: text(c) })), line.map(pixel), { ...room, ...rules });
      return offsets && labelled.map((c, index) => ({
        x: Math.log10(c.kl), y: decode(c).value, ax: offsets[index].dx, ay: offsets[index].dy,
        text: plain(text(c)), font: ringed.includes(c) ? { color: INK, weight: 700 } : {},
        arrowhead: 0, arrowwidth: 1, arrowcolor: colour(c), standoff: 6, borderpad: 0,
      }));
    };
    // Every marker has a label or none has: one without would take its neighbour's name.
    const flawed = (c) => title(c) + (decode(c).flaw && ` (${decode(c).flaw})`);
    const names = field.length <= MOST_NAMES && label(flawed, steps, { reach: isNarrow(scene) ? 40 : 66 });
    const numbered = (mayCross) => label((c) => String(fastestFirst.indexOf(c) + 1), [], { reach: mayCross ? 200 : 80, mayCross });
    const annotations = names || numbered(false) || numbered(true) || [];
    if (!names) {
      part(scene, "numbers").append(...fastestFirst.map((c) => element("li", {}, swatch(c, colour(c)), element("b", {}, flawed(c)),
        element("span", { className: "quiet" }, ` ${number(decode(c).value)} tokens/s, KL ${c.klText}`))));
    }
    const isBounded = klBound > 10 ** left && klBound < 10 ** right;
    const beyond = { type: "rect", layer: "below", x0: klBound, x1: 10 ** right, yref: "paper", y0: 0, y1: 1, fillcolor: "#b04a00", opacity: 0.06, line: { width: 0 } };

    return plot(scene, "frontier", [
      { ...place(steps), mode: "lines", hoverinfo: "skip", line: { color: "#8794a2", width: 1.5, dash: "dot" } },
      { ...place(ringed), mode: "markers", hoverinfo: "skip", marker: { symbol: "circle-open", size: 21, color: INK } },
      {
        ...place(field), mode: "markers", error_y: whiskers(field.map(decode), "#8794a2"),
        marker: { size: 11, color: field.map(colour), symbol: field.map(symbol) },
        hovertext: field.map((c) => `<b>${plain(title(c))}</b><br>${ranged(decode(c), "tokens/s")}<br>KL ${plain(c.klText)}`),
      },
    ], {
      height, margin, annotations, shapes: isBounded ? [beyond] : [],
      xaxis: axis(scene, "KL from the fp32 model (log scale)", {
        type: "log", range: [left, right], tickvals: ticks.map((power) => 10 ** power), ticktext: ticks.map(tickText),
      }),
      yaxis: axis(scene, "Decode, tokens/s", { range: [0, top] }),
    });
  }

  // `series` are {name, values, marks}, with a value for each of `field`.
  function drawBars(scene, chart, field, series) {
    const places = field.map((_, index) => index);
    const isPaired = series.length > 1;
    const longest = Math.max(...series.flatMap(({ values }) => values), 0) || 1;
    const names = field.map((c) => wrapped(title(c), isNarrow(scene) ? 24 : 36));
    const step = Math.max((scene.isPrinted ? 18 : 27) + (isPaired ? 13 : 0), ...names.map((lines) => 16 * lines.length + 2));
    return plot(scene, chart, series.map(({ name, values, marks }, index) => ({
      type: "bar", orientation: "h", name, x: values, y: places, cliponaxis: false,
      marker: { color: isPaired ? ["#8794a2", "#0067a3"][index] : field.map((c) => c.colour) },
      text: values.map((value, row) => (value === null ? "" : number(value) + (marks?.[row] ?? ""))), textposition: "outside",
      hovertext: field.map((c, row) => `<b>${plain(title(c))}</b><br>${name}: ${number(values[row] ?? 0)} MB`),
    })), {
      height: 56 + field.length * step + (isPaired ? 24 : 0), bargap: 0.3,
      margin: { l: 8, r: 16, t: isPaired ? 32 : 8, b: 28 },
      showlegend: isPaired, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      xaxis: axis(scene, "", { range: [0, longest * 1.22], tickformat: ",~r" }),
      yaxis: axis(scene, "", {
        range: [field.length - 0.5, -0.5], showgrid: false, zeroline: false, fixedrange: true,
        tickvals: places, ticktext: names.map((lines) => lines.map(plain).join("<br>")),
      }),
    });
  }

  function drawFootprint(scene) {
    const field = scene.shown.filter((c) => c.size !== null).sort((a, b) => a.size - b.size);
    for (const note of scene.root.querySelectorAll(".size-note")) note.hidden = !field.some((c) => c.isAsStored);
    const of = (key) => field.map((c) => c.timings[scene.point]?.[key] ?? null);
    const size = { name: "Size", values: field.map((c) => c.size), marks: field.map((c) => (c.isAsStored ? "*" : "")) };
    const memory = [{ name: "Process", values: of("memory") }, { name: "GPU", values: of("gpuMemory") }];
    return Promise.all([
      drawBars(scene, "size", field, [size]),
      drawBars(scene, "memory", field, memory.filter(({ values }) => values.some((value) => value !== null))),
    ]);
  }

  function drawCurve(scene, measure, along) {
    const { contest: { points }, point, shown } = scene;
    const [moving, fixed] = along === "batch" ? [0, 1] : [1, 0];
    const line = [...points.keys()].filter((i) => points[i][fixed] === points[point][fixed]);
    const x = line.map((i) => points[i][moving]);
    const isRate = measure === "decode";
    return plot(scene, `${measure}-${along}`, shown.map((c) => {
      const figures = line.map((i) => c.timings[i]?.[measure] ?? null);
      return {
        x, y: figures.map((figure) => figure && figure.value), error_y: whiskers(figures, c.colour),
        mode: "lines+markers+text", marker: { size: 8, symbol: symbol(c) }, cliponaxis: false,
        text: figures.map((figure) => (figure?.flaw ? "~" : "")), textposition: "top right", textfont: { color: c.colour, size: 17, weight: 700 },
        line: { color: c.colour, width: 1.75, dash: c.isEligible ? "solid" : "dot" },
        hovertext: figures.map((figure) => figure && `<b>${plain(title(c))}</b><br>${ranged(figure, isRate ? "tokens/s" : "ms")}`),
      };
    }), {
      xaxis: axis(scene, along === "batch" ? "Batch" : "Sequence, tokens", {
        type: "log", ...(x.length <= 10 && { tickvals: x, ticktext: x.map(String) }),
      }),
      yaxis: isRate ? axis(scene, "", { rangemode: "tozero" }) : axis(scene, "log scale", logTicks(shown, line)),
    });
  }

  // Plotly's own minor labels on a log axis are bare digits, which read as values.
  function logTicks(shown, line) {
    const times = shown.flatMap((c) => line.flatMap((i) => c.timings[i]?.firstToken.value ?? []));
    const ratio = Math.max(...times) / Math.min(...times);
    if (!(ratio > 5)) return { type: "log", tickformat: ",~r" };
    const tickvals = [];
    for (let power = -2; power < 8; power++) {
      for (const digit of ratio > 300 ? [1] : [1, 2, 5]) tickvals.push(digit * 10 ** power);
    }
    return { type: "log", tickvals, ticktext: tickvals.map(number) };
  }

  function drawScene(scene) {
    const { root, contest, point, shown } = scene;
    const [batch, sequence] = contest.points[point];
    const captions = { point: pointText([batch, sequence]), batch: `batch ${batch}`, sequence: `sequence ${sequence}` };
    for (const [name, text] of Object.entries(captions)) {
      for (const span of root.querySelectorAll(`.at-${name}`)) span.textContent = `at ${text}`;
    }
    part(scene, "scope").replaceChildren(`${contest.title} `, element("span", {}, `at ${captions.point}. ${contest.hardware}`));
    for (const span of root.querySelectorAll(".of-contest")) span.textContent = nameOf(contest);
    part(scene, "key").replaceChildren(...shown.map((c) => element("span", {}, swatch(c, c.colour), title(c))));
    return Promise.all([
      drawFrontier(scene),
      drawFootprint(scene),
      ...["decode", "firstToken"].flatMap((measure) => ["batch", "sequence"].map((along) => drawCurve(scene, measure, along))),
    ]);
  }

  // The view holds names, since a later run may have written another page to the same file.
  const nameOf = (contest) => contest.title + (contest.isSplit ? `: ${contest.hardware}` : "");
  const chosen = () => contests.find((contest) => nameOf(contest) === view.contest) ?? contests[opening];
  const pointOf = (contest) => {
    const index = contest.points.map(pointText).indexOf(view.point);
    return index < 0 ? contest.point : index;
  };
  const isShown = (contest, c) => view.shown?.[`${nameOf(contest)}/${c.name}`] ?? c.rank < COLOURS.length;

  async function draw() {
    delete document.body.dataset.drawn;
    const contest = chosen();
    await drawScene({ root: byId("charts"), contest, point: pointOf(contest), shown: contest.contenders.filter((c) => isShown(contest, c)) });
    document.body.dataset.drawn = "true";
  }

  function showContest() {
    const contest = chosen();
    byId("contest").selectedIndex = contests.indexOf(contest);
    byId("point").replaceChildren(...contest.points.map((point) => element("option", {}, pointText(point))));
    byId("point").selectedIndex = pointOf(contest);
    const boxes = [...contest.contenders].sort((a, b) => a.rank - b.rank).map((c) => {
      const box = element("input", { type: "checkbox", autocomplete: "off", checked: isShown(contest, c) });
      box.addEventListener("change", () => {
        remember({ shown: { ...view.shown, [`${nameOf(contest)}/${c.name}`]: box.checked } });
        draw();
      });
      return element("label", {}, box, " ", c.name);
    });
    byId("shown").lastElementChild.replaceChildren(...boxes);
    draw();
  }

  for (const contest of contests) {
    const rate = (c) => c.timings[contest.point]?.decode.value ?? 0;
    [...contest.contenders]
      .sort((a, b) => b.isWinner - a.isWinner || b.isEligible - a.isEligible || rate(b) - rate(a))
      .forEach((c, rank) => Object.assign(c, { rank, colour: COLOURS[rank % COLOURS.length] }));
  }
  byId("contest").append(...contests.map((contest) => element("option", {}, nameOf(contest))));
  byId("contest").parentElement.hidden = contests.length === 1;
  for (const choice of ["contest", "point"]) {
    byId(choice).addEventListener("change", () => {
      remember({ [choice]: byId(choice).selectedOptions[0].textContent });
      (choice === "contest" ? showContest : draw)();
    });
  }
  // Labels are placed in pixels, so a new width needs more than Plotly's own resizing.
  let [width, timer] = [innerWidth, 0];
  addEventListener("resize", () => {
    if (innerWidth === width || byId("printed").hasChildNodes()) return;
    width = innerWidth;
    clearTimeout(timer);
    timer = setTimeout(draw, 100);
  });
  // Paper has no selectors, so it gets charts of its own: every contest, with every variant.
  function clearPrinted() {
    for (const chart of byId("printed").querySelectorAll(".chart")) Plotly.purge(chart);
    byId("printed").replaceChildren();
  }
  addEventListener("beforeprint", () => {
    clearPrinted();
    for (const contest of contests) {
      const root = byId("printed").appendChild(element("div", {}, byId("to-print").content.cloneNode(true)));
      drawScene({ root, contest, point: pointOf(contest), shown: contest.contenders, isPrinted: true });
    }
  });
  addEventListener("afterprint", clearPrinted);
  showContest();
})();
