"""A small encyclopedia of an invented coast, whose questions each take two searches.

An agent has three, so one that wastes two on the glossary cannot answer.
"""

import re

EXPORTS = {
    "Aldermouth": "timber",
    "Brinewick": "salt",
    "Corrowen": "copper",
    "Dunmarrow": "wool",
    "Eskhaven": "herring",
    "Fallowquay": "barley",
    "Gannetby": "slate",
    "Hollin": "cider",
    "Islestead": "linen",
    "Juniport": "amber",
    "Kelderry": "glass",
    "Lowenna": "honey",
}
SHIPS = [
    *("Albatross", "Bittern", "Cormorant", "Curlew", "Dunlin", "Egret", "Fulmar", "Godwit"),
    *("Guillemot", "Heron", "Kestrel", "Lapwing", "Merlin", "Osprey", "Petrel", "Plover"),
    *("Puffin", "Redshank", "Sanderling", "Shearwater", "Skua", "Teal", "Whimbrel", "Wigeon"),
]
BUILT_IN = dict(zip(SHIPS, [*EXPORTS, *reversed(EXPORTS)], strict=True))
GLOSSARY = {
    "ship": "A ship is named at her launch, usually for a bird.",
    "port": "A port on this coast has a harbour master and a yard.",
    "export": "An export is taxed by weight as it leaves the quay.",
}


def make_passages(built_in=BUILT_IN, exports=EXPORTS):
    """Passages by title."""
    return {
        **{ship: f"The {ship} was built in {port}." for ship, port in built_in.items()},
        **{port: f"{port} chiefly exports {goods}." for port, goods in exports.items()},
        **GLOSSARY,
    }


PASSAGES = make_passages()


def look_up(query):
    """The titles and texts of up to two passages whose titles are words of the query."""
    words = re.findall(r"\w+", query.casefold())
    titles = [title for title in PASSAGES if title.casefold() in words][:2]
    return titles, [PASSAGES[title] for title in titles]


def prompt(ship):
    question = f"What is the chief export of the port where the ship {ship} was built?"
    return [{"role": "user", "content": f"{question} Search, then answer in one word."}]


def questions():
    """Each with its answer, and the answer of its first hop."""
    return [
        {"prompt": prompt(ship), "port": port, "answer": EXPORTS[port]}
        for ship, port in BUILT_IN.items()
    ]
