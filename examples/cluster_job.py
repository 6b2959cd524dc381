"""Extracts the same fields from many documents, with one job for each. It prints a line of JSON for each document.

After `ray up`: python examples/cluster_job.py ray://HEAD:10001 contracts/*.pdf
"""

import argparse
import json
from pathlib import Path

import evoke_dist

QUESTION = "Who signed this contract, and in which year?"
SCHEMA = {
    "type": "object",
    "properties": {
        "signed_by": {"type": "string", "maxLength": 60},
        "year": {"type": "integer", "minimum": 1900, "maximum": 2100},
    },
    "required": ["signed_by", "year"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("documents", nargs="+", type=Path)
    arguments = parser.parse_args()

    with evoke_dist.connect(arguments.address) as client:
        # All are queued first, so that every engine has work. They go on even if this program ends.
        jobs = {path: client.submit([path], QUESTION, budget=1024, schema=SCHEMA) for path in arguments.documents}
        for path, job in jobs.items():
            status = job.wait()
            found = json.loads(job.results()[0]["answer"]) if status.state == "done" else {"error": status.error}
            print(json.dumps({"document": str(path)} | found))


if __name__ == "__main__":
    main()
