"""Writes the invented table that the example `table` is tried on. Usage: make_parcels.py FILE"""

import random
import sys
from pathlib import Path

ROWS = 300


def parcel(draw: random.Random) -> str:
    weight, length = round(draw.uniform(0.2, 30), 1), draw.randint(10, 120)
    distance = round(1000 * draw.random() ** 2 + 1, 1)
    is_express = draw.random() < 0.3
    price = 4 + 0.6 * weight + 0.03 * distance + (10.4 if is_express else 0) + draw.gauss(0, 0.5)
    load = weight / 30 + distance / 1000 + draw.gauss(0, 0.03)
    vehicle = "bike" if load < 0.5 else "van" if load < 1 else "truck"
    service = "express" if is_express else "standard"
    return f"{weight},{length},{distance},{service},{price:.2f},{vehicle}\n"


def main() -> None:
    draw = random.Random(0)
    rows = "".join(parcel(draw) for _ in range(ROWS))
    Path(sys.argv[1]).write_text("weight_kg,length_cm,distance_km,service,price,vehicle\n" + rows)


if __name__ == "__main__":
    main()
