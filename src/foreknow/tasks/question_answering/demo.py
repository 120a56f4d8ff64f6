"""The demo's data: a table of geographic facts, and questions to ask. There are no training questions."""

_ROWS = """\
France; Paris; euro; French
Spain; Madrid; euro; Spanish
Mexico; Mexico City; peso; Spanish
Brazil; Brasília; real; Portuguese
Portugal; Lisbon; euro; Portuguese
Japan; Tokyo; yen; Japanese
Austria; Vienna; euro; German
Switzerland; Bern; franc; German|French|Italian|Romansh
Egypt; Cairo; pound; Arabic
Peru; Lima; sol; Spanish|Quechua|Aymara"""
TABLE = [dict(zip(("country", "capital", "currency", "language"), row.split("; "))) for row in _ROWS.splitlines()]
QUESTIONS = ("Which countries pay with the euro currency?", "What is the capital of Kenya?")
NEW_FACT = ("Kenya", "capital", "Nairobi")
