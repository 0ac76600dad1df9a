// The system page: the device, the precisions and the fast paths in use.

import { fetchJson } from "./api.js";
import { createCard, createTable, h } from "./dom.js";

const BACKEND_LABELS = { cpu_kernels: "CPU kernels", static: "Static shapes, in PyTorch" };
const FAST_PATH_LABELS = { gpu: "GPU", cuda_graphs: "CUDA graphs", cpu_kernels: "CPU kernels" };

const formatMemory = (bytes) => `${(bytes / 2 ** 30).toFixed(1)} GiB`;

function createDeviceCard(report) {
  const gpuRows = report.gpus.map((gpu) => [
    `GPU ${gpu.index}`,
    `${gpu.name}, ${formatMemory(gpu.memory_bytes)}, compute capability ${gpu.compute_capability}`,
  ]);
  const cudaSupport = report.cuda_version ? `for CUDA ${report.cuda_version}` : "without CUDA";
  const rows = [
    ["Device", `${report.device}, ${formatMemory(report.memory_bytes)}`],
    ...gpuRows,
    ["CPU threads", report.threads],
    ["NVIDIA driver", report.driver_version ?? "Not found"],
    ["PyTorch", `${report.torch_version}, built ${cudaSupport}`],
    ["Backend", BACKEND_LABELS[report.backend]],
  ];
  return createCard("Hardware", createTable(["Property", "Value"], rows));
}

function createPrecisionCard(report) {
  const entries = [["Default", report.precision], ...Object.entries(report.family_precision)];
  const rows = entries.map(([family, precision]) => [
    family,
    precision.lora_training,
    precision.full_training,
    precision.serving,
  ]);
  return createCard("Precision", createTable(["Model family", "LoRA", "Full tuning", "Serving"], rows));
}

function createFastPathCard(report) {
  const rows = report.fast_paths.map((path) => [
    FAST_PATH_LABELS[path.name] ?? path.name,
    path.in_use ? "Yes" : "No",
    [path.detail, path.fix && h("p.muted", {}, `Fix: ${path.fix}`)],
  ]);
  return createCard("Fast paths", createTable(["Name", "In use", "Detail"], rows));
}

export async function renderSystemPage() {
  const report = await fetchJson("/v1/diagnostics");
  const cards = [createDeviceCard(report), createPrecisionCard(report), createFastPathCard(report)];
  return h("div.stack", {}, h("h1", {}, "System"), cards);
}
