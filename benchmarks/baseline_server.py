"""A baseline classification server: FastAPI, transformers and peft, without batching."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", type=Path)
    parser.add_argument("--port", type=int)
    args = parser.parse_args()
    manifest = json.loads((args.adapter / "finetune.json").read_bytes())
    labels = manifest["spec"]["labels"]
    tokenizer = AutoTokenizer.from_pretrained(args.adapter)
    base_model = AutoModelForSequenceClassification.from_pretrained(manifest["base"]["id"], num_labels=len(labels))
    model = PeftModel.from_pretrained(base_model, args.adapter).eval()
    app = FastAPI()

    @app.post("/v1/classify")
    def classify_text(body: dict[str, Any]) -> dict[str, Any]:
        with torch.inference_mode():
            logits = model(**tokenizer(body["input"], return_tensors="pt")).logits
        return {"data": [{"label": labels[logits.argmax()]}]}

    uvicorn.run(app, port=args.port, log_level="error")


if __name__ == "__main__":
    main()
