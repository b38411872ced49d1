"""The server or one client of Flower's FedAvg, on the bench job. Clients keep their AdamW state."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import flwr
import torch
from transformers import LlamaForCausalLM

from bench.peers import cross_entropy
from bench.relay import HOST


def load(model: Any, arrays: list[Any]) -> None:
    with torch.no_grad():
        for weight, values in zip(model.parameters(), arrays, strict=True):
            weight.copy_(torch.from_numpy(values))


def arrays_of(model: Any) -> list[Any]:
    return [weight.detach().numpy() for weight in model.parameters()]


def serve(model: Any, args: argparse.Namespace) -> None:
    def record(number: int, arrays: list[Any], _: object) -> None:
        load(model, arrays)
        with (args.out / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": number * args.local_steps}), file=file)

    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        evaluate_fn=record,
        initial_parameters=flwr.common.ndarrays_to_parameters(arrays_of(model)),
    )
    config = flwr.server.ServerConfig(num_rounds=args.steps // args.local_steps)
    flwr.server.start_server(server_address=f"{HOST}:{args.port}", config=config, strategy=strategy)
    model.save_pretrained(args.out / "model")


def take_part(model: Any, args: argparse.Namespace) -> None:
    lines = (args.data / f"{args.role}.jsonl").read_text().splitlines()
    batches = iter(
        torch.tensor([json.loads(line)["input_ids"] for line in lines]).split(args.batch)
    )
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)

    class Client(flwr.client.NumPyClient):  # type: ignore[misc]
        def fit(self, parameters: list[Any], _: object) -> tuple[list[Any], int, dict[str, float]]:
            load(model, parameters)
            for _step in range(args.local_steps):
                ids = next(batches)
                cross_entropy(model(ids[:, :-1], use_cache=False).logits, ids[:, 1:]).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), args.clip)
                optimizer.step()
                optimizer.zero_grad()
            return arrays_of(model), args.local_steps * args.batch, {}

    while not (args.out / "metrics.jsonl").exists():  # the server writes it once it listens
        time.sleep(0.1)
    flwr.client.start_client(server_address=f"{HOST}:{args.port}", client=Client().to_client())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", help="server, or a site's name")
    parser.add_argument("data", type=Path, help="the folder with the model and each site's rows")
    parser.add_argument("out", type=Path)
    for flag in ("--port", "--steps", "--batch", "--local-steps"):
        parser.add_argument(flag, type=int, required=True)
    for flag in ("--lr", "--clip"):
        parser.add_argument(flag, type=float, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = LlamaForCausalLM.from_pretrained(args.data / "model")
    (serve if args.role == "server" else take_part)(model, args)


if __name__ == "__main__":
    main()
