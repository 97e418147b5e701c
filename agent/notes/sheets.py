from agent.notes.blocks import Block, Render

Sheet = Block
__all__ = ["Render", "Sheet"]
