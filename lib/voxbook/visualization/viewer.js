// A point is an array of three fractions of the field of view, along the axes nearest to left, posterior and superior.
const scene = JSON.parse(document.getElementById("scene").textContent);
const root = document.getElementById("viewer"), form = root.querySelector("form");
const SIDE = 512, CHECKER_SIDE = 64, GRID_LINE_COUNT = 20, FLICKER_MILLISECONDS = 450;
const ORANGE = [255, 140, 0], RED = [217, 38, 26], BLUE = [26, 89, 230];
// Radiological convention. `letters` are those of the left, right, top and bottom sides.
const PLANES = [
  { name: "Axial", across: 0, down: 1, normal: 2, letters: "RLAP" },
  { name: "Coronal", across: 0, down: 2, normal: 1, letters: "RLSI" },
  { name: "Sagittal", across: 1, down: 2, normal: 0, letters: "APSI" },
];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

async function decodeLayer(layer) {
  const image = new Image();
  await new Promise(resolve => { image.onload = resolve; image.src = layer.url; });
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d", { willReadFrequently: true });
  context.drawImage(image, 0, 0);
  const pixels = context.getImageData(0, 0, image.width, image.height).data, [width, height, depth] = layer.size;
  layer.voxels = new Uint8Array(width * height * depth);
  for (let z = 0, index = 0; z < depth; z++)
    for (let y = 0; y < height; y++) {
      const start = (Math.floor(z / layer.columns) * height + y) * image.width + (z % layer.columns) * width;
      for (let x = 0; x < width; x++) layer.voxels[index++] = pixels[4 * (start + x)];
    }
}

// For each fraction along an axis: the offsets of its two neighbouring voxels, and the second one's weight.
function locateTaps(layer, axis, fractions, isNearest) {
  const length = layer.size[axis], stride = [1, layer.size[0], layer.size[0] * layer.size[1]][axis];
  return fractions.map(fraction => {
    const position = clamp(fraction * length - 0.5, 0, length - 1), first = Math.floor(position + (isNearest ? 0.5 : 0));
    return [first * stride, Math.min(first + 1, length - 1) * stride, isNearest ? 0 : position - first];
  });
}

function sampleLayer(name, pane, isNearest = false) {
  const layer = scene.layers[name], { voxels } = layer, values = new Float32Array(pane.width * pane.height);
  const columns = locateTaps(layer, pane.across, pane.columns, isNearest), scale = (layer.high - layer.low) / 255;
  const [[near, far, depth]] = locateTaps(layer, pane.normal, [getSliceFraction(pane)], isNearest);
  const read = offset => voxels[near + offset] + depth * (voxels[far + offset] - voxels[near + offset]);
  let index = 0;
  for (const [top, bottom, v] of locateTaps(layer, pane.down, pane.rows, isNearest))
    for (const [left, right, u] of columns) {
      const upper = (1 - u) * read(top + left) + u * read(top + right);
      values[index++] = layer.low + scale * (upper + v * ((1 - u) * read(bottom + left) + u * read(bottom + right) - upper));
    }
  return values;
}

function getSliceFraction(pane) {
  return (pane.slider.valueAsNumber + 0.5) / pane.sliceCount;
}

// The strongest edges, thinned by non-maximum suppression.
function findEdges(values, width) {
  const across = new Float32Array(values.length), down = new Float32Array(values.length);
  for (let index = 3 * width; index < values.length - 3 * width; index++) {
    if ((index + 2) % width < 4) continue;
    for (let offset = -2; offset <= 2; offset++) {
      across[index] += values[index + offset * width + 2] - values[index + offset * width - 2];
      down[index] += values[index + 2 * width + offset] - values[index - 2 * width + offset];
    }
  }
  const magnitudes = across.map((value, index) => Math.sqrt(value * value + down[index] * down[index]));
  const sorted = magnitudes.filter((_, index) => index % 7 === 0).sort();
  const quantile = fraction => sorted[Math.floor(fraction * (sorted.length - 1))];
  const threshold = Math.max(0.2 * quantile(0.99), quantile(0.8), 1e-3);
  return magnitudes.map((magnitude, index) => {
    if (magnitude <= threshold) return 0;
    const step = Math.round(across[index] / magnitude) + width * Math.round(down[index] / magnitude);
    return magnitude >= magnitudes[index - step] && magnitude > magnitudes[index + step];
  });
}

// The fixed image minus its mean at each intensity of the moving image, so that a difference of contrast cancels.
function computeDifference(fixed, moving) {
  const sums = new Float64Array(32), counts = new Float64Array(32), bins = Uint8Array.from(moving, value => 31.99 * value);
  bins.forEach((bin, index) => { sums[bin] += fixed[index]; counts[bin]++; });
  return fixed.map((value, index) => 0.5 + value - sums[bins[index]] / counts[bins[index]]);
}

function combineImages(mode, fixed, moving, width) {
  const blend = form.blend.valueAsNumber;
  const isOddSquare = index => (Math.floor(index % width / CHECKER_SIDE) + Math.floor(index / width / CHECKER_SIDE)) % 2;
  if (mode === "Fixed" || (mode === "Flicker" && isFlickerFixed)) return fixed;
  if (mode === "Blend") return fixed.map((value, index) => value + blend * (moving[index] - value));
  if (mode === "Checkerboard") return fixed.map((value, index) => isOddSquare(index) ? moving[index] : value);
  return mode === "Difference" ? computeDifference(fixed, moving) : moving;
}

const formatBar = (low, colours, high) =>
  `${low}<i style="background: linear-gradient(to right, ${colours.map(colour => `rgb(${colour})`)})"></i>${high}`;

// Each overlay has a `legend`, and a function that calls `tint(index, colour, opacity)` on the pixels that it covers.
const OVERLAYS = {
  None: { legend: () => "", draw() {} },
  Grid: {
    legend: () => "The grid is square in the moving image. It shows the deformation without its affine part.",
    draw(pane, tint) {
      const spacing = SIDE / GRID_LINE_COUNT;
      sampleLayer(`shift${pane.across}`, pane).forEach((shift, index) => drawLine(index, index % pane.width + shift / pane.pixelSize));
      sampleLayer(`shift${pane.down}`, pane).forEach((shift, index) =>
        drawLine(index, Math.floor(index / pane.width) + pane.downSign * shift / pane.pixelSize));
      function drawLine(index, position) {
        tint(index, [80, 220, 255], Math.max(1.1 - Math.abs(position - spacing * Math.round(position / spacing)), 0));
      }
    },
  },
  Jacobian: {
    legend() {
      const { low, high, minimum, maximum } = scene.layers.jacobian;
      const bar = formatBar(Math.exp(low).toFixed(2), [BLUE, [128, 128, 128], RED], Math.exp(high).toFixed(2));
      return `Volume in the moving image over volume in the fixed one: ${bar}. The values shown range from ${minimum.toFixed(2)} to ${maximum.toFixed(2)}.`;
    },
    draw(pane, tint) {
      const { high } = scene.layers.jacobian;
      sampleLayer("jacobian", pane).forEach((value, index) => tint(index, value > 0 ? RED : BLUE, 0.8 * Math.abs(value) / high));
    },
  },
  Quality: {
    legend: () => `Local correlation of the descriptors: ${formatBar("0", [RED, [128, 128, 128]], "0.8 or more")}. Red regions are misaligned, or differ between the scans.`,
    draw: (pane, tint) => sampleLayer("quality", pane).forEach((value, index) => tint(index, RED, Math.max(0.8 - value, 0))),
  },
  Labels: {
    legend: () => "The fixed labels have solid outlines, and the registered moving labels have dotted ones.",
    draw(pane, tint) {
      for (const name of ["fixedLabels", "movingLabels"].filter(name => name in scene.layers))
        sampleLayer(name, pane, true).forEach((label, index, labels) => {
          const isGap = name === "movingLabels" && (index % pane.width + Math.floor(index / pane.width)) % 4 < 2;
          if (label && !isGap && [-1, 1, -pane.width, pane.width].some(step => labels[index + step] !== label))
            tint(index, [0, 2.1, 4.2].map(phase => 160 + 95 * Math.cos(2.4 * label + phase)), 1);
        });
    },
  },
};

function drawAnnotations(context, pane) {
  context.font = "18px system-ui, sans-serif";
  context.textAlign = "center";
  context.textBaseline = "middle";
  context.fillStyle = "#ffe9a8";
  context.shadowColor = "black";
  context.shadowBlur = 3;
  const anchors = [[12, SIDE / 2], [SIDE - 12, SIDE / 2], [SIDE / 2, 14], [SIDE / 2, SIDE - 14]];
  if (scene.isVolume) anchors.forEach((anchor, side) => context.fillText(pane.letters[side], ...anchor));
  const limit = pane.pixelSize * SIDE / 4, decade = 10 ** Math.floor(Math.log10(limit));
  const length = [5, 2, 1].map(factor => factor * decade).find(candidate => candidate <= limit);
  context.fillRect(14, SIDE - 14, length / pane.pixelSize, 3);
  context.textAlign = "left";
  context.fillText(`${Number(length.toPrecision(1))} mm`, 14, SIDE - 28);
}

function drawPane(pane) {
  const mode = form.mode.value, level = form.level.valueAsNumber, width = form.window.valueAsNumber;
  const applyWindow = value => clamp(0.5 + (value - level) / width, 0, 1);
  const [fixed, moving] = ["fixed", form.registered.checked ? "after" : "before"].map(name => sampleLayer(name, pane).map(applyWindow));
  const image = new ImageData(pane.width, pane.height), pixels = image.data;
  combineImages(mode, fixed, moving, pane.width).forEach((value, index) => {
    pixels[4 * index] = pixels[4 * index + 1] = pixels[4 * index + 2] = 255 * value;
    pixels[4 * index + 3] = 255;
  });
  const tint = (index, colour, opacity) => {
    for (let channel = 0; channel < 3; channel++) pixels[4 * index + channel] += opacity * (colour[channel] - pixels[4 * index + channel]);
  };
  if (mode === "Edges") findEdges(fixed, pane.width).forEach((isEdge, index) => isEdge && tint(index, ORANGE, 1));
  OVERLAYS[form.overlay.value].draw(pane, tint);
  const context = pane.canvas.getContext("2d");
  context.reset();
  context.fillRect(0, 0, SIDE, SIDE);
  context.putImageData(image, (SIDE - pane.width) >> 1, (SIDE - pane.height) >> 1);
  drawAnnotations(context, pane);
  const position = scene.centre[pane.normal] + (getSliceFraction(pane) - 0.5) * scene.extent[pane.normal];
  const slice = `${pane.name}, slice ${pane.slider.valueAsNumber + 1} of ${pane.sliceCount}, at ${position.toFixed(1)} mm`;
  const flickerState = mode === "Flicker" ? (isFlickerFixed ? "Fixed" : "Moving") : "";
  pane.caption.textContent = [scene.isVolume && slice, flickerState].filter(Boolean).join(": ");
}

function createPane(plane) {
  const figure = document.createElement("figure"), pixelSize = Math.max(...scene.extent.slice(0, scene.isVolume ? 3 : 2)) / SIDE;
  figure.innerHTML = `<canvas width="${SIDE}" height="${SIDE}" tabindex="0" role="img" aria-label="${plane.name} view"></canvas>
    <input type="range" min="0" aria-label="${plane.name} slice"><figcaption></figcaption>`;
  root.querySelector(".panes").append(figure);
  const [canvas, slider, caption] = figure.children, sliceCount = scene.layers.fixed.size[plane.normal];
  const [width, height] = [plane.across, plane.down].map(axis => Math.max(Math.round(scene.extent[axis] / pixelSize), 1));
  const listFractions = count => Array.from({ length: count }, (_, index) => (index + 0.5) / count);
  const downSign = plane.down === 2 ? -1 : 1, rows = downSign < 0 ? listFractions(height).reverse() : listFractions(height);
  const pane = { ...plane, canvas, slider, caption, sliceCount, pixelSize, width, height, downSign, rows, columns: listFractions(width) };
  // The midline itself is a featureless gap between the hemispheres.
  Object.assign(slider, { max: sliceCount - 1, hidden: sliceCount === 1 }).value = Math.floor(sliceCount * (plane.normal ? 0.5 : 0.55));
  const stepSlice = (event, step) => { event.preventDefault(); slider.valueAsNumber += step; drawPane(pane); };
  slider.oninput = () => drawPane(pane);
  canvas.onwheel = event => { if (document.activeElement === canvas && scene.isVolume) stepSlice(event, -Math.sign(event.deltaY)); };
  canvas.onkeydown = event => {
    const step = { ArrowUp: 1, ArrowRight: 1, ArrowDown: -1, ArrowLeft: -1, PageUp: 10, PageDown: -10 }[event.key];
    if (step) stepSlice(event, step);
  };
  canvas.onclick = event => {
    const pick = (fractions, offset) =>
      fractions[clamp(Math.floor(offset * SIDE / canvas.clientWidth - (SIDE - fractions.length) / 2), 0, fractions.length - 1)];
    const point = { [plane.across]: pick(pane.columns, event.offsetX), [plane.down]: pick(rows, event.offsetY) };
    for (const other of panes.filter(other => other !== pane)) {
      other.slider.value = Math.floor(point[other.normal] * other.sliceCount);
      drawPane(other);
    }
  };
  return pane;
}

function drawViewer() {
  form.blend.disabled = form.mode.value !== "Blend";
  root.querySelector(".legend").innerHTML = OVERLAYS[form.overlay.value].legend();
  panes.forEach(drawPane);
}

let isFlickerFixed = false;
await Promise.all(Object.values(scene.layers).map(decodeLayer));
const panes = PLANES.slice(0, scene.isVolume ? 3 : 1).map(createPane);
form.oninput = drawViewer;
setInterval(() => {
  if (form.mode.value !== "Flicker") return;
  isFlickerFixed = !isFlickerFixed;
  panes.forEach(drawPane);
}, FLICKER_MILLISECONDS);
drawViewer();
root.setAttribute("aria-busy", "false");
