apiVersion: v2
name: warmpod
description: A KV-cache-aware router and indexer for LLM fleets
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [llm, inference, kv-cache, router, vllm, sglang]
