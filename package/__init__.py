"""Train small language models.

from stockpot import pretrain; pretrain.main(data="books/", max_steps=500)
"""
