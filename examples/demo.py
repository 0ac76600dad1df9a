"""Start the service, fine-tune on tickets.csv over REST, print predictions, and leave the service running.

The tickets are invented and model-labelled.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx

from finetune import Client

HOME_DIRECTORY = Path(os.environ.get("FINETUNE_HOME", ".demo"))
NEW_TICKETS = [
    "You took the money from my card two times",
    "My package should have been here on Monday",
    "I can't sign in and the reset email never comes",
    "The editor crashes whenever I paste a table",
]


def find_free_port() -> int:
    for port in range(int(os.environ.get("FINETUNE_PORT", 8000)), 65536):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)):
                return port
    sys.exit("No port is free.")


def is_service_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def start_service() -> tuple[str, str]:
    """Return the URL and process id of the demo's service, reusing one that a previous run left running."""
    address_path = HOME_DIRECTORY / "demo.txt"
    log_path = HOME_DIRECTORY / "service.log"
    if address_path.exists():
        url, process_id = address_path.read_text().split()
        if is_service_healthy(url):
            return url, process_id
    HOME_DIRECTORY.mkdir(mode=0o700, parents=True, exist_ok=True)
    port = find_free_port()
    command = [
        str(Path(sys.executable).with_name("finetune")),
        "serve",
        "--home",
        str(HOME_DIRECTORY),
        "--port",
        str(port),
    ]
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, start_new_session=True
        )
    url = f"http://127.0.0.1:{port}"
    while not is_service_healthy(url):
        if process.poll() is not None:
            sys.exit(f"The service did not start:\n{log_path.read_text()}")
        time.sleep(0.3)
    address_path.write_text(f"{url} {process.pid}")
    return url, str(process.pid)


def main() -> None:
    print("Starting the service. Its first start compiles kernels for this CPU, which takes about a minute.")
    url, process_id = start_service()
    with Client(url) as client:
        job = client.train(Path(__file__).with_name("tickets.csv"), lambda event: print(" ", event["message"]))
        model = job["fine_tuned_model"]
        print(f"\n{model} labels four tickets that it has not seen:")
        for text, entry in zip(NEW_TICKETS, client.classify(model, NEW_TICKETS)["data"], strict=True):
            print(f"  {entry['label']:9}{entry['score']:.2f}  {text}")
    print(f"""
The service and its dashboard are running at {url} (stop it with `kill {process_id}`). Try:

  curl {url}/v1/classify -H 'Content-Type: application/json' \\
    -d '{{"model": "{model}", "input": "Where is my parcel?"}}'
  curl {url}/v1/models/{model}/card""")


if __name__ == "__main__":
    main()
