# PIPELINE DEFINITION
# Name: gate
# Description: Compare a model with the champion, and give the verdict.
# Inputs:
#    dataset: str
#    model: str
#    recipe: str
#    scores: str
# Outputs:
#    Output: str
components:
  comp-gate:
    executorLabel: exec-gate
    inputDefinitions:
      parameters:
        dataset:
          description: The output of commit.
          parameterType: STRING
        model:
          description: The output of train.
          parameterType: STRING
        recipe:
          description: The output of snapshot, or any recipe. It gives the model's
            name and the gate's keys.
          parameterType: STRING
        scores:
          description: The output of evaluate.
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-gate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - gate
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef gate(recipe: str, model: str, dataset: str, scores: str) -> str:\n\
          \    \"\"\"Compare a model with the champion, and give the verdict.\n\n\
          \    Args:\n        recipe: The output of snapshot, or any recipe. It gives\
          \ the model's name and the gate's keys.\n        model: The output of train.\n\
          \        dataset: The output of commit.\n        scores: The output of evaluate.\n\
          \    \"\"\"\n    from kfvision_pipelines import runtime\n\n    return runtime.gate(recipe=recipe,\
          \ model=model, dataset=dataset, scores=scores)\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: gate
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: gate
    tasks:
      gate:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-gate
        inputs:
          parameters:
            dataset:
              componentInputParameter: dataset
            model:
              componentInputParameter: model
            recipe:
              componentInputParameter: recipe
            scores:
              componentInputParameter: scores
        taskInfo:
          name: gate
  inputDefinitions:
    parameters:
      dataset:
        description: The output of commit.
        parameterType: STRING
      model:
        description: The output of train.
        parameterType: STRING
      recipe:
        description: The output of snapshot, or any recipe. It gives the model's name
          and the gate's keys.
        parameterType: STRING
      scores:
        description: The output of evaluate.
        parameterType: STRING
  outputDefinitions:
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
