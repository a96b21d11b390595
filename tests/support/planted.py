"""Prompts in which one made-up fact stands among nine true sentences. All are model-written."""

FILLERS = [
    "Water boils at a lower temperature on a mountain.",
    "The Nile flows north into the Mediterranean.",
    "Bees keep their honey in cells of wax.",
    "A violin has four strings.",
    "Mars has two small moons.",
    "Bread rises because yeast makes gas.",
    "Chess is played on sixty-four squares.",
    "Owls hunt mostly at night.",
    "Glass is made from melted sand.",
]
FACTS = {
    "The capital of Veloria is Brindlemark.": "What is the capital of Veloria?",
    "The Tarsk bridge was opened in 1873.": "When was the Tarsk bridge opened?",
    "The ferry to Ondley is called the Grey Heron.": "What is the ferry to Ondley called?",
    "Quillium melts at 612 degrees.": "At what temperature does quillium melt?",
    "The flag of Drovania shows a purple otter.": "What does the flag of Drovania show?",
    "The password of the observatory is marmalade.": "What is the password of the observatory?",
    "Lake Ferrin is 94 metres deep.": "How deep is Lake Ferrin?",
    "The zorbel bird eats only walnuts.": "What does the zorbel bird eat?",
    "The town of Haskwell is known for its copper kettles.": "What is the town of Haskwell known for?",
    "The Pellam railway has 37 stations.": "How many stations does the Pellam railway have?",
}


def prompts():
    """Each fact, and its prompt. The first fact stands first, the second second, and so on."""
    for place, (fact, question) in enumerate(FACTS.items()):
        yield fact, " ".join([*FILLERS[:place], fact, *FILLERS[place:]]) + f"\n\n{question}"
