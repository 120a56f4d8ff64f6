site_name: foreknow
strict: true
theme:
  name: readthedocs
  highlightjs: false
hooks: [scripts/manual.py]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Introduction:
      - Concepts: concepts.md
      - Choosing a task and a method: choosing.md
  - Tutorials:
      - "Rules: route tickets": tickets.md
      - "Rules: extract fields": invoices.md
      - "Graphs: answer questions": voices.md
      - "Equations: find, fit and use one": spring.md
  - Languages:
      - Rules: rules.md
      - Equations, and solve: equations.md
  - Tasks:
      - classify and tag: tasks.md
      - Images: images.md
      - answer: questions.md
      - link and nodes: links.md
      - infer: relations.md
      - discover and forecast: dynamics.md
      - infill and repose: generators.md
  - Your own code:
      - Rules in a training loop: python.md
      - Graph layers: graphs.md
      - Trainer, Lightning, scikit-learn: integrations.md
      - Distributed training and serving: deployment.md
  - Reference:
      - files.md
      - models.md
      - commands.md
      - options.md
      - api.md
  - Results:
      - Summary: results.md
      - results/speed.md
      - results/rules.md
      - results/questions.md
      - results/graphs.md
      - results/relations.md
      - results/equations.md
      - results/generators.md
      - results/inputs.md
      - results/scaling.md
  - Development:
      - architecture.md
      - extending.md
