# PIPELINE DEFINITION
# Name: evaluate
# Description: Score a model on each sample of the test split, and give the scores. The champion is scored too, for the gate.
# Inputs:
#    dataset: str
#    model: str
#    recipe: str [Default: '']
# Outputs:
#    Output: str
components:
  comp-evaluate:
    executorLabel: exec-evaluate
    inputDefinitions:
      parameters:
        dataset:
          description: The output of commit.
          parameterType: STRING
        model:
          description: The output of train, or models:/NAME@champion.
          parameterType: STRING
        recipe:
          defaultValue: ''
          description: 'As gate will get it, since it names the registered model.
            Empty: the one that trained the model.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-evaluate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef evaluate(model: str, dataset: str, recipe: str = \"\") -> str:\n\
          \    \"\"\"Score a model on each sample of the test split, and give the\
          \ scores. The champion is scored too, for the gate.\n\n    Args:\n     \
          \   model: The output of train, or models:/NAME@champion.\n        dataset:\
          \ The output of commit.\n        recipe: As gate will get it, since it names\
          \ the registered model. Empty: the one that trained the model.\n    \"\"\
          \"\n    from kfvision_pipelines import runtime\n\n    return runtime.evaluate(model=model,\
          \ dataset=dataset, recipe=recipe)\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: evaluate
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: evaluate
    tasks:
      evaluate:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-evaluate
        inputs:
          parameters:
            dataset:
              componentInputParameter: dataset
            model:
              componentInputParameter: model
            recipe:
              componentInputParameter: recipe
        taskInfo:
          name: evaluate
  inputDefinitions:
    parameters:
      dataset:
        description: The output of commit.
        parameterType: STRING
      model:
        description: The output of train, or models:/NAME@champion.
        parameterType: STRING
      recipe:
        defaultValue: ''
        description: 'As gate will get it, since it names the registered model. Empty:
          the one that trained the model.'
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
