// Hands each element's `data-chart` to uPlot. charts.py describes the data.
(() => {
  const plots = new Map();
  const REACH = 18;
  const variable = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
  const short = (value) => Number(value.toPrecision(3)).toLocaleString("en", { maximumSignificantDigits: 3 });

  function duration(ms) {
    const [unit, scale] = [["s", 1e3], ["ms", 1], ["µs", 1e-3]].find((each) => ms >= each[1]) ?? ["ns", 1e-6];
    return `${short(ms / scale)} ${unit}`;
  }

  function look(name) {
    const dots = (size, stroke, fill, width = 1) => ({
      paths: () => null,
      points: { show: true, size, width, stroke: variable(stroke), fill: variable(fill) },
    });
    const line = (colour, more) => ({ stroke: variable(colour), width: 2, spanGaps: true, points: { show: false }, ...more });
    return {
      trial: dots(8, "card", "trial"),
      other: dots(8, "card", "other"),
      failed: dots(9, "bad", "card", 2),
      withdrawn: dots(9, "card", "bad"),
      round: dots(8, "card", "winner"),
      winner: dots(13, "card", "winner", 2),
      steps: line("good", { paths: uPlot.paths.stepped({ align: 1 }) }),
      roof: line("muted"),
      guide: line("winner", { dash: [6, 4] }),
    }[name];
  }

  // Round values on a logarithmic axis: the finest set of which no more than `most` are in range.
  function roundValues(low, high, most) {
    const fine = Array.from({ length: 90 }, (_, step) => 1 + step / 10);
    const sets = [fine, fine.filter((_, i) => i % 2 === 0), fine.filter((_, i) => i % 5 === 0), [1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1, 3], [1]];
    let values;
    for (const set of sets) {
      values = [];
      for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power++) {
        values.push(...set.map((digit) => digit * 10 ** power).filter((value) => value >= low && value <= high));
      }
      if (values.length <= most) break;
    }
    // Just below a power of ten they lie far closer than just above it.
    const gap = (high / low) ** (1 / (most + 2));
    return values.reduceRight((kept, value) => (value * gap > kept[0] ? kept : [value, ...kept]), []);
  }

  function axis(described, upright, width) {
    const font = `12px ${variable("sans")}`;
    const common = {
      font, labelFont: font, label: described.label || null, labelSize: described.label ? 20 : 0, size: upright ? 60 : 28,
      stroke: variable("muted"), grid: { stroke: variable("line"), width: 1 }, ticks: { show: false },
    };
    if (described.names) {
      const { names } = described;
      const room = (width - 70) / names.length;
      const longest = Math.min(14, Math.max(...names.map((name) => name.length)));
      const slanted = longest * 7 > room;
      const every = slanted ? Math.ceil(16 / room) : 1;
      const fitted = (name) => (name.length > 14 && (slanted || name.length * 6 > room) ? `${name.slice(0, 13)}…` : name);
      return {
        ...common, grid: { show: false }, rotate: slanted ? 45 : 0, size: slanted ? 22 + longest * 5 : 28,
        splits: () => names.map((_, place) => place).filter((place) => place % every === 0),
        values: (_, places) => places.map((place) => fitted(names[place])),
      };
    }
    if (described.unit === "count") return { ...common, incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 1e5] };
    return {
      ...common,
      splits: () => roundValues(...described.range, upright ? 6 : width / 70),
      filter: (_, values) => values,
      values: (_, values) => values.map(described.unit === "ms" ? duration : short),
    };
  }

  const scale = (described) => ({
    time: false,
    distr: described.names || described.unit === "count" ? 1 : 3,
    range: () => described.range,
  });

  function explainPoints(plot, points) {
    const tip = Object.assign(document.createElement("div"), { className: "tip", hidden: true });
    const at = (point) => [plot.valToPos(point.x, "x"), plot.valToPos(point.y, "y")];
    function nearest(event) {
      const box = plot.over.getBoundingClientRect();
      let [found, least] = [null, REACH];
      for (const point of points) {
        const [x, y] = at(point);
        const distance = Math.hypot(box.left + x - event.clientX, box.top + y - event.clientY);
        if (distance < least) [found, least] = [point, distance];
      }
      return found;
    }
    plot.over.append(tip);
    plot.over.addEventListener("mousemove", (event) => {
      const point = nearest(event);
      tip.hidden = !point;
      plot.over.style.cursor = point?.link ? "pointer" : "";
      if (!point) return;
      const [x, y] = at(point);
      tip.textContent = point.tip;
      tip.style.left = `${Math.max(-60, Math.min(x + 12, plot.over.clientWidth - tip.offsetWidth))}px`;
      tip.style.top = `${y + 12}px`;
    });
    plot.over.addEventListener("mouseleave", () => (tip.hidden = true));
    plot.over.addEventListener("click", (event) => {
      const link = nearest(event)?.link;
      if (link) location.assign(link);
    });
  }

  function draw(element) {
    const chart = JSON.parse(element.dataset.chart);
    // uPlot wants one sorted x for all series, so each point gets a row of its own.
    const rows = chart.series.flatMap((series) => series.points.map((point) => ({ ...point, series })));
    rows.sort((one, other) => one.x - other.x);
    const columns = chart.series.map((series) => rows.map((row) => (row.series === series ? row.y : null)));
    const options = {
      width: element.clientWidth, height: element.clientHeight, padding: [8, 12, 0, 0],
      legend: { show: false }, cursor: { show: false },
      scales: { x: scale(chart.x), y: scale(chart.y) },
      axes: [axis(chart.x, false, element.clientWidth), axis(chart.y, true)],
      series: [{}, ...chart.series.map((series) => look(series.look))],
    };
    plots.get(element)?.destroy();
    plots.set(element, new uPlot(options, [rows.map((row) => row.x), ...columns], element));
    explainPoints(plots.get(element), rows.filter((row) => row.tip));
  }

  // It also fires once for each element that it is given.
  const resizing = new ResizeObserver((entries) => entries.forEach(({ target }) => target.isConnected && draw(target)));

  function refresh() {
    for (const [element, plot] of plots) {
      if (element.isConnected) continue;
      resizing.unobserve(element);
      plot.destroy();
      plots.delete(element);
    }
    document.querySelectorAll("[data-chart]").forEach((element) => plots.has(element) || resizing.observe(element));
  }

  refresh();
  document.addEventListener("htmx:afterSwap", refresh);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => [...plots.keys()].forEach(draw));
})();
