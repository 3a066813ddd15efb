"""pymoo's ask-and-tell interface, one generation at a time, on the tabular benchmark."""

from pymoo.core.evaluator import Evaluator
from pymoo.core.termination import NoTermination
from pymoo.problems.static import StaticProblem

from sr_moo.operators import GuidedGA
from sr_moo.problems import TableProblem

problem = TableProblem(psnr_only=True, max_params="80K")
algorithm = GuidedGA(pop_size=8).setup(problem, termination=NoTermination(), seed=1)

for generation in range(1, 6):
    offspring = algorithm.ask()
    # Evaluate the offspring by any means, then return F, G and the credits to the algorithm.
    scores = problem.evaluate(offspring.get("X"), return_values_of=["F", "G", "credits"], return_as_dictionary=True)
    Evaluator().eval(StaticProblem(problem, **scores), offspring)
    algorithm.tell(offspring)
    best = algorithm.opt[0]
    print(f"Generation {generation}: {-best.F[0]:.3f} dB, {problem.decode(best.X).chain}")

print(f"The best in the table: {-problem.pareto_front()[0, 0]:.3f} dB")
