format: jb-book
root: index
parts:
  - caption: Beginning
    chapters:
      - file: chapters/00_start_here
      - file: chapters/primer
      - file: chapters/01_datasets
  - caption: Federated LoRA DeiT
    chapters:
      - file: federated-deit
      - file: chapters/02_class_imbalance
      - file: chapters/attention
      - file: chapters/03_multiscale_deit
      - file: chapters/04_lora
      - file: chapters/05_distillation
      - file: chapters/06_federated_training
      - file: chapters/07_baselines
  - caption: Two views, boxes and a swarm
    chapters:
      - file: mvcavit
      - file: chapters/08_two_view_model
      - file: chapters/09_lesion_localisation
      - file: chapters/10_particle_swarm
  - caption: Checking the models
    chapters:
      - file: chapters/11_ablations
      - file: chapters/12_grad_cam
  - caption: Putting it to use
    chapters:
      - file: chapters/13_privacy
      - file: chapters/14_your_own_data
  - caption: Conclusion
    chapters:
      - file: chapters/15_reproduction_report
      - file: chapters/16_beyond_the_papers
      - file: chapters/17_your_own_idea
      - file: course
      - file: glossary
      - file: references
  - caption: Manual
    chapters:
      - file: manual/install
      - file: manual/data
      - file: manual/own-data
      - file: manual/checks
      - file: manual/parameters
      - file: manual/improved
      - file: manual/own-ideas
      - file: manual/runs
      - file: manual/results
      - file: manual/deployment
      - file: manual/privacy
      - file: manual/studies
      - file: manual/maps
      - file: manual/speed
      - file: manual/choices
      - file: manual/equations
      - file: manual/api
      - file: manual/development
