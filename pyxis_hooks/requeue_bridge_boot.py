"""Joins the start-up code, which stands alone, to the adapters of frameworks that have no entry point."""

__import__("requeue_bridge_start").install({"transformers.trainer": "bridge_client.automatic:hugging_face"})
