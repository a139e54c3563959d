"""A driver whose workers die on one picture, then at their start, then find other weights."""

import json
import os
import sys
from dataclasses import replace

from vitcli import Classifier
from vitcli.distributed import RayRunner, connected
from vitcli.errors import UsageError


class DiesOn:
    identifies = False

    def __init__(self, path, loader):
        self.path, self.loader = path, loader

    def load(self, source):
        if source.path == self.path:
            os._exit(1)
        return self.loader.load(source)


class DiesOnArrival:
    def __init__(self):
        self.driver = os.getpid()

    def __setstate__(self, state):
        if state["driver"] != os.getpid():
            os._exit(1)


def print_refusal(classifier, folder):
    try:
        list(classifier.classify(folder))
    except UsageError as error:
        print(json.dumps(str(error)))


if __name__ == "__main__":
    address, weights, folder, deadly = sys.argv[1:]
    classifier = Classifier(weights, runner=RayRunner(address))
    loader = classifier.model.loader
    with connected(address):  # each run has to hand its workers' cores back
        classifier.model = replace(classifier.model, loader=DiesOn(deadly, loader))
        for result in classifier.classify(folder):
            answer = {"error": result.error} if result.error else {"logits": result.logits.tolist()}
            print(json.dumps({"path": result.path, **answer}))
        classifier.model = replace(classifier.model, loader=DiesOnArrival())
        print_refusal(classifier, folder)
        classifier.model = replace(classifier.model, loader=loader)
        vars(classifier.model.checkpoint)["fingerprint"] = "other"
        print_refusal(classifier, folder)
