# Answers that are certain to be JSON of one shape.
version: 1
model:
  source: hf:HuggingFaceTB/SmolLM2-135M-Instruct
prompts:
  items: [{city: Lisbon}, {city: Osaka}, {city: Nairobi}]
  template: "Describe {{ city }} as JSON, with its country and continent."
  chat: true
generate:
  max_tokens: 64
  sampler:
    - grammar:
        json_schema:
          type: object
          properties:
            country: {type: string, maxLength: 20}
            continent: {enum: [Africa, Asia, Europe, other]}
          required: [country, continent]
          additionalProperties: false
    - greedy
