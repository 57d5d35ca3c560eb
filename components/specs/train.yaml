# PIPELINE DEFINITION
# Name: train
# Description: Train, resume, or find the training finished, and give its bundle.
# Inputs:
#    dataset: str
#    gpus_per_node: int [Default: 1.0]
#    nodes: int [Default: 1.0]
#    recipe: str
# Outputs:
#    Output: str
components:
  comp-train:
    executorLabel: exec-train
    inputDefinitions:
      parameters:
        dataset:
          description: The output of commit.
          parameterType: STRING
        gpus_per_node:
          defaultValue: 1.0
          description: 'Workers on each node, one for each GPU. 0: one worker on the
            CPU.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        nodes:
          defaultValue: 1.0
          description: How many nodes' workers to start.
          isOptional: true
          parameterType: NUMBER_INTEGER
        recipe:
          description: The output of snapshot, or any recipe.
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-train:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - train
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef train(recipe: str, dataset: str, nodes: int = 1, gpus_per_node:\
          \ int = 1) -> str:\n    \"\"\"Train, resume, or find the training finished,\
          \ and give its bundle.\n\n    Args:\n        recipe: The output of snapshot,\
          \ or any recipe.\n        dataset: The output of commit.\n        nodes:\
          \ How many nodes' workers to start.\n        gpus_per_node: Workers on each\
          \ node, one for each GPU. 0: one worker on the CPU.\n    \"\"\"\n    from\
          \ kfvision_pipelines import runtime\n\n    return runtime.train(recipe=recipe,\
          \ dataset=dataset, nodes=nodes, gpus_per_node=gpus_per_node)\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: train
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: train
    tasks:
      train:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-train
        inputs:
          parameters:
            dataset:
              componentInputParameter: dataset
            gpus_per_node:
              componentInputParameter: gpus_per_node
            nodes:
              componentInputParameter: nodes
            recipe:
              componentInputParameter: recipe
        taskInfo:
          name: train
  inputDefinitions:
    parameters:
      dataset:
        description: The output of commit.
        parameterType: STRING
      gpus_per_node:
        defaultValue: 1.0
        description: 'Workers on each node, one for each GPU. 0: one worker on the
          CPU.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      nodes:
        defaultValue: 1.0
        description: How many nodes' workers to start.
        isOptional: true
        parameterType: NUMBER_INTEGER
      recipe:
        description: The output of snapshot, or any recipe.
        parameterType: STRING
  outputDefinitions:
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
