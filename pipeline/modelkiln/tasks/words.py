"""Holds the words that items are made of. They are model-written."""

from typing import NamedTuple

NAMES = ("Nora", "Felix", "Imani", "Hugo", "Priya", "Oscar", "Leila", "Tomas", "Greta", "Kenji")
CITIES = ("Lisbon", "Oslo", "Nairobi", "Toronto", "Madrid", "Vienna", "Dublin", "Lima", "Seoul")
THINGS = ("lamp", "ladder", "basket", "pencil", "blanket", "mirror", "candle", "bucket", "kettle")
JOBS = ("nurse", "pilot", "teacher", "plumber", "chemist", "farmer", "tailor", "architect")
OPPOSITES = (
    ("hot", "cold"),
    ("fast", "slow"),
    ("early", "late"),
    ("wet", "dry"),
    ("open", "closed"),
    ("heavy", "light"),
    ("strong", "weak"),
    ("up", "down"),
)


class Language(NamedTuple):
    """Sentences about the colours of things. The nouns of one language share a gender."""

    fact: str
    question: str
    things: str
    colours: str


LANGUAGES = (
    Language(
        "{thing} ist {colour}. ",
        "Welche Farbe hat {thing}?",
        "das Auto,das Haus,das Boot,das Buch",
        "rot,blau,grün,gelb,schwarz",
    ),
    Language(
        "{thing} est {colour}. ",
        "De quelle couleur est {thing} ?",
        "le vélo,le bateau,le chapeau,le livre",
        "rouge,bleu,vert,jaune,noir",
    ),
    Language(
        "{thing}是{colour}色的。",
        "{thing}是什么颜色的？",
        "汽车,房子,帽子,书",
        "红,蓝,绿,黄,黑",
    ),
    Language(
        "{thing} es {colour}. ",
        "¿De qué color es {thing}?",
        "el coche,el barco,el sombrero,el libro",
        "rojo,azul,verde,amarillo,negro",
    ),
    Language(
        "{thing}は{colour}色です。",
        "{thing}は何色ですか。",
        "車,家,帽子,本",
        "赤,青,緑,黄,黒",
    ),
    Language(
        "{thing} {colour}ый. ",
        "Какого цвета {thing}?",
        "дом,стол,мяч,поезд",
        "красн,бел,сер,розов,оранжев",
    ),
    Language(
        "{thing} é {colour}. ",
        "De que cor é {thing}?",
        "o carro,o barco,o chapéu,o livro",
        "vermelho,azul,verde,amarelo,preto",
    ),
    Language(
        "{thing} è {colour}. ",
        "Di che colore è {thing}?",
        "il treno,il tavolo,il cappello,il libro",
        "rosso,blu,verde,giallo,nero",
    ),
)
