#!/bin/sh
# The event comes as JSON on standard input. Here you could send it by mail, or to a chat.
cat >> alerts.jsonl
