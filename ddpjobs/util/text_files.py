from ddpjobs.util.files import read_text

__all__ = ["read_text"]
