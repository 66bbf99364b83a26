# Find the variant that classifies support tickets soonest, within a size and a loss.
# There are no variants here, so the workflow searches for them. Run it from the repository's root:
#   assay run --configfile examples/ticket-classifier.yaml

models:
  smollm2-135m: HuggingFaceTB/SmolLM2-135M-Instruct  # or the folder of your fine-tune

tasks:
  tickets:
    data: examples/tickets.csv  # made-up tickets, model-labelled
    prompt: "Ticket: {text}\nTopic:"
    answer: label
    choices: [billing, bug]

goal:
  best: first_token_ms
  at: {batch: 1, sequence: 400, new_tokens: 3}
  require: {folder_mb: 120, first_token_ms: 300, kl_mean: 0.1, tickets_drop: 0.01}
