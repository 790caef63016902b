"""`expcore ui` serves a live page over what is on disk and in git. It writes nothing, and needs no torch.

catalog.py joins the rows of git and the queue (stored.py), of the attempts (live.py) and of the sweeps, and
failing.py adds the notes of failed stages. The server does all the arithmetic. The page is plain scripts with
no build step, and draws its own SVG, since a charting library takes longer to load than 200 experiments.
"""
