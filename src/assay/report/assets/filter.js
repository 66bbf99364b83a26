// Reads what was typed into a filter as conditions on the table's rows.
// `columns` are {key, title, index, isNumeric, isPercent}, and a row has `texts` and `values` by index.
// A condition is {keeps(row), reading}, or {problem} if the text means nothing.
function filterReader(columns, rows) {
  "use strict";
  const NUMBER = String.raw`-?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d*[.,]\d+|\d+)(?:e-?\d+)?`;
  const UNIT = String.raw`%|ms|mb|gb|tokens/s|s`;
  const AMOUNT = new RegExp(`^(${NUMBER})(${UNIT})?$`);
  const RANGE = new RegExp(String.raw`^(${NUMBER})(?:\.\.|-)(${NUMBER})(${UNIT})?$`);
  // Each unit's ending in a column's key, its size in that column's unit, and the column that it means alone.
  const UNITS = {
    ms: ["_ms", 1, "first_token_ms"], s: ["_ms", 1000, "first_token_ms"], mb: ["_mb", 1, "size_mb"],
    gb: ["_mb", 1000, "size_mb"], "tokens/s": ["_per_s", 1, "decode_tokens_per_s"],
  };
  const BOUNDS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };

  const label = (column) => column.title.toLowerCase().replace("\u2011", "-").split(",")[0];
  const exactly = (name) => columns.find((c) => c.key.toLowerCase() === name) ?? columns.find((c) => label(c) === name);
  const named = (name) => exactly(name) ?? columns.find((c) => c.key.toLowerCase().startsWith(name) || label(c).startsWith(name));
  const digits = (text) => Number(/^-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$/.test(text) ? text.replaceAll(",", "") : text.replace(",", "."));
  const holds = (column, value) => rows.some((row) => row.values[column.index] === value);

  const words = (text) => text.toLowerCase()
    .replaceAll("\u2264", "<=").replaceAll("\u2265", ">=").replaceAll("==", "=")
    .replace(/[,;](\s|$)/g, " ")
    .replace(/(\d)\s*(?:\.\.|\sto\s)\s*(?=[\d.-])/g, "$1..")
    .replace(/([<>=:])\s+/g, "$1")
    .replace(new RegExp(String.raw`(\d)\s+(${UNIT})(?=\s|$)`, "g"), "$1$2")
    .split(/\s+/).filter(Boolean);

  // In a column of percentages, 80, 80% and the config's 0.8 are the same.
  function amount(column, number, unit) {
    const value = digits(number);
    if (column.isPercent) return unit === "%" || (!unit && Math.abs(value) >= 1) ? value / 100 : unit ? NaN : value;
    if (!unit) return value;
    return unit in UNITS && column.key.endsWith(UNITS[unit][0]) ? value * UNITS[unit][1] : NaN;
  }

  function onText(column, sign, text) {
    if (sign in BOUNDS) return { problem: `${column.title} holds text, so it takes no bound.` };
    const cell = (row) => row.texts[column.index];
    if (sign === "=") return { keeps: (row) => cell(row).split(", ").includes(text), reading: `${column.title} is \u201c${text}\u201d` };
    const isWanted = sign !== "!=";
    return { keeps: (row) => cell(row).includes(text) === isWanted, reading: `${column.title} ${isWanted ? "has" : "lacks"} \u201c${text}\u201d` };
  }

  function onColumn(column, sign, text) {
    if (!column.isNumeric) return onText(column, sign, text);
    const cell = (row) => row.values[column.index];
    const worded = (value) => (column.isPercent ? `${Number((value * 100).toPrecision(6))}%` : value);
    const [range, single] = [!(sign in BOUNDS) && text.match(RANGE), text.match(AMOUNT)];
    const values = range ? [range[1], range[2]].map((end) => amount(column, end, range[3])) : [single ? amount(column, single[1], single[2]) : NaN];
    if (values.some(Number.isNaN)) return { problem: `${column.title} takes a number, a bound such as <100, or a range such as 10..50.` };
    const [low, high] = [Math.min(...values), Math.max(...values)];
    if (range) return { keeps: (row) => cell(row) >= low && cell(row) <= high, reading: `${column.title} from ${worded(low)} to ${worded(high)}` };
    if (sign in BOUNDS) return { keeps: (row) => BOUNDS[sign](cell(row), low), reading: `${column.title} ${sign} ${worded(low)}` };
    // The reader types a figure as the table rounds it.
    const isEqual = (row) => cell(row) === low || parseFloat(row.texts[column.index].replaceAll(",", "")) === digits(single[1]);
    const isWanted = sign !== "!=";
    return { keeps: (row) => isEqual(row) === isWanted, reading: `${column.title} ${isWanted ? "=" : "\u2260"} ${worded(low)}` };
  }

  const anyOf = (conditions) => conditions.find((one) => one.problem) ?? {
    keeps: (row) => conditions.some((one) => one.keeps(row)),
    reading: conditions.map((one) => one.reading).join(" or "),
  };
  const signed = (word) => word.match(/^([^<>=!:]*)(<=|>=|!=|[<>=:])(.*)$/)?.slice(1);

  // A column's own filter. Every bound must hold, and one of the plain numbers.
  function ofColumn(column, text) {
    const parts = words(text).map((word) => (signed(word)?.[0] === "" ? signed(word).slice(1) : [":", word])).filter(([, rest]) => rest);
    const isChoice = ([sign]) => column.isNumeric && sign === ":";
    const read = (some) => some.map(([sign, rest]) => onColumn(column, sign, rest));
    const choices = read(parts.filter(isChoice));
    return [...read(parts.filter((part) => !isChoice(part))), ...(choices.length ? [anyOf(choices)] : [])];
  }

  const texts = columns.filter((column) => !column.isNumeric);
  const grid = ["batch", "sequence"].map(exactly);
  const inText = (word) => ({ keeps: (row) => texts.some((c) => row.texts[c.index].includes(word)), reading: `\u201c${word}\u201d` });

  function ofWord(word) {
    const [name, sign, rest] = signed(word) ?? [];
    if (rest === "") return []; // still being typed
    if (name === "") {
      const column = exactly(UNITS[rest.match(AMOUNT)?.[2]]?.[2] ?? "size_mb");
      if (!column || rest.endsWith("%")) return { problem: `Name the column before ${word}, as in kl<0.1.` };
      return { ...onColumn(column, sign, rest), hint: "To bound another column, name it: first_token_ms<300." };
    }
    if (name && named(name)) return onColumn(named(name), sign, rest);
    if (name && !rows.some(inText(word).keeps)) {
      return { problem: `No column is named ${name}. There are ${columns.map((c) => c.key).join(", ")}.` };
    }
    if (!AMOUNT.test(word)) return inText(word);
    const axes = grid.filter((column) => holds(column, digits(word)));
    if (axes.length) return anyOf(axes.map((column) => onColumn(column, "=", word)));
    const figures = columns.filter((c) => c.isNumeric).map((c) => onColumn(c, "=", word)).filter((one) => one.keeps);
    return { ...anyOf([inText(word), ...figures]), reading: `\u201c${word}\u201d` };
  }

  // The free filter. Every word must hold.
  function ofAny(text) {
    const spaced = columns.filter((c) => label(c).includes(" ")).sort((a, b) => label(b).length - label(a).length);
    const keyed = spaced.reduce((rest, c) => rest.replaceAll(label(c), () => c.key), text.toLowerCase());
    const typed = [];
    for (const word of words(keyed)) {
      const last = typed.at(-1);
      const follows = last && !signed(last);
      if (follows && signed(word)?.[0] === "" && (exactly(last) || (named(last) && !rows.some(inText(last).keeps)))) typed.push(typed.pop() + word);
      else if (follows && exactly(last)?.isNumeric && (AMOUNT.test(word) || RANGE.test(word))) typed.push(`${typed.pop()}=${word}`);
      else typed.push(word);
    }
    const numbers = typed.filter((word) => AMOUNT.test(word));
    if (numbers.length !== 2 || !grid.every((column, n) => holds(column, digits(numbers[n])))) return typed.flatMap(ofWord);
    return [...typed.filter((word) => !AMOUNT.test(word)).flatMap(ofWord), ...grid.map((column, n) => onColumn(column, "=", numbers[n]))];
  }

  return { ofColumn, ofAny };
}
