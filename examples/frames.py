"""Takes a messy spreadsheet to typed columns, and labels a data frame with confidences.

Start `headrace serve`, install pandas and pyarrow, and run `python examples/frames.py`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pandas
from pydantic import BaseModel, Field

from headrace import Client

HERE = Path(__file__).parent
URL = os.environ.get("HEADRACE_URL", "http://127.0.0.1:8000")


class Ticket(BaseModel):
    product: Literal["kettle", "toaster", "grinder", "scales"]
    price: int = Field(ge=0, le=1000)
    wants_refund: bool


# tickets.csv has a title, semicolons, blank rows and its header twice. The command reads it as it is.
# Edit a ticket and run this again: with --update, only that row is computed.
template = "Message: {customer message}\n\nGive its product, price and wants_refund as JSON."
flags = ["--url", URL, "--template", template, "--schema", json.dumps(Ticket.model_json_schema()), "--update"]
command = [sys.executable, "-m", "headrace_cli", "run", str(HERE / "tickets.csv"), "-o", "tickets.parquet", *flags]
subprocess.run(command, check=True)
tickets = pandas.read_parquet("tickets.parquet")[["Ticket", *Ticket.model_fields]]
print(tickets, tickets.dtypes, sep="\n")

reviews = pandas.read_csv(HERE / "reviews.csv")
with Client(URL) as client:
    question = "Review: {text}\n\nIs this review positive or negative? Answer in one word."
    labelled = client.map(reviews, question, choices=["Positive", "Negative"], confidence=True)
print("The least sure, to check by hand:")
print(labelled.nsmallest(3, "confidence")[["text", "answer", "confidence"]])
